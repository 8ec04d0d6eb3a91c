"""Labels for training and auditing: from the data's own column, overruled by a file of rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from stoutflow.context.rules import RuleLine, one_of, read_rules
from stoutflow.flows.networks import Network, is_in_networks, parse_network
from stoutflow.flows.schema import LABEL
from stoutflow.flows.services import PROTOCOLS, PortRange, parse_ports
from stoutflow.formatting import format_count

_KEYS = ("host", "peer", "port", "proto", "since", "until", "family")
_VERDICTS = ("malicious", "benign", "unknown")
_UNNAMED = "malicious"


@dataclass(frozen=True)
class LabelRule:
    """Flows that meet every condition given."""

    text: str
    verdict: str
    family: str | None = None
    hosts: tuple[Network, ...] = ()
    peers: tuple[Network, ...] = ()
    ports: tuple[PortRange, ...] = ()
    protos: tuple[str, ...] = ()
    since: datetime | None = None
    until: datetime | None = None

    def matches(self, flows: pl.DataFrame) -> pl.Series:
        def among(end: str, networks: Sequence[Network]) -> pl.Expr:
            return pl.lit(is_in_networks(flows[end], networks) if networks else True)

        conditions = [
            (among("src_ip", self.hosts) & among("dst_ip", self.peers))
            | (among("dst_ip", self.hosts) & among("src_ip", self.peers))
        ]
        if self.ports:
            conditions.append(pl.any_horizontal(map(_on_ports, self.ports)))
        if self.protos:
            conditions.append(pl.col("proto").is_in(self.protos))
        if self.since:
            conditions.append(pl.col("start") >= self.since)
        if self.until:
            conditions.append(pl.col("start") < self.until)
        return flows.with_columns(hit=pl.all_horizontal(conditions).fill_null(False))["hit"]


class Labeller:
    """Applies rules in order, a later one overruling an earlier, and counts their matches."""

    def __init__(self, rules: Sequence[LabelRule] = ()) -> None:
        self.rules = tuple(rules)
        self.matches = [0] * len(self.rules)
        self.given = self.malicious = self.background = 0

    @classmethod
    def read(cls, path: str | Path | None, tz: str | None = None) -> Labeller:
        lines = read_rules(Path(path), _KEYS, bare="verdict") if path else ()
        return cls([_rule(line, tz) for line in lines])

    def apply(self, flows: pl.DataFrame) -> pl.DataFrame:
        """`label` is null only where a rule says unknown; `family` only for malicious flows."""
        # CTU-13 names each activity of a capture's one malware: From-Botnet-V47-TCP-Attempt-SPAM.
        named = pl.col("family").str.extract(r"(?i)botnet-([^-]+)")
        flows = flows.with_columns(
            verdict=pl.col("label").cast(pl.String), family=named.fill_null(pl.col("family"))
        )
        self.given += flows["verdict"].count()
        for place, rule in enumerate(self.rules):
            hit = rule.matches(flows)
            self.matches[place] += int(hit.sum())
            flows = flows.with_columns(
                verdict=pl.when(hit).then(pl.lit(rule.verdict)).otherwise("verdict"),
                family=pl.when(hit).then(pl.lit(rule.family, pl.String)).otherwise("family"),
            )
        self.background += flows["verdict"].null_count()
        self.malicious += int((flows["verdict"] == "malicious").sum())
        verdict = pl.col("verdict").fill_null("benign")
        return flows.with_columns(
            label=verdict.cast(LABEL, strict=False),
            family=pl.when(verdict == "malicious").then(pl.col("family").fill_null(_UNNAMED)),
        ).drop("verdict")

    def sources(self) -> list[str]:
        """Where the labels came from, for a model's card."""
        counts = {
            "labelled in the data": self.given,
            "matched by rules": sum(self.matches),
            "unlabelled, and counted as benign": self.background,
        }
        return [f"{format_count(count, 'flow')} {how}" for how, count in counts.items() if count]

    def notes(self) -> Iterator[str]:
        for rule, count in zip(self.rules, self.matches, strict=True):
            yield f"{format_count(count, 'flow')} matched: {rule.text}"
        if self.background:
            yield (
                f"{format_count(self.background, 'unlabelled flow')} counted as benign background;"
                " a label rule can mark flows as unknown."
            )


def _on_ports(ports: PortRange) -> pl.Expr:
    proto = pl.col("proto") == ports.proto if ports.proto else pl.col("proto") != "icmp"
    return proto & pl.col("dst_port").is_between(ports.low, ports.high)


def _rule(line: RuleLine, tz: str | None) -> LabelRule:
    verdicts = line.values("verdict", one_of(_VERDICTS))
    since, until = (line.moment(key, tz) for key in ("since", "until"))
    if len(verdicts) != 1:
        raise line.error("start the rule with malicious, benign or unknown")
    if since and until and since >= until:
        raise line.error("since= must be earlier than until=")
    return LabelRule(
        line.text,
        verdicts[0],
        line.fields.get("family"),
        hosts=line.values("host", parse_network),
        peers=line.values("peer", parse_network),
        ports=line.values("port", parse_ports),
        protos=line.values("proto", one_of(PROTOCOLS)),
        since=since,
        until=until,
    )
