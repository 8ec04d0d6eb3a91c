"""Contact with listed addresses, networks, names, certificates and TLS clients."""

from collections.abc import Iterator

import polars as pl

from stoutflow.features.channel.activity import Activity
from stoutflow.features.channel.conversations import ANSWERED, list_answered_values
from stoutflow.flows.addresses import AddressRanges
from stoutflow.flows.networks import is_in_networks
from stoutflow.flows.selector import Selector
from stoutflow.formatting import format_bytes, format_count, format_list
from stoutflow.signals.core.finding import Finding, Subject, compute_short_id
from stoutflow.signals.core.signal import TROJAN, Row, Signal
from stoutflow.signals.core.thresholds import Limit

# By the relation of an indirect match
_REASONS = {
    "alias": "an alias of the listed name {}",
    "answer": "which resolves to the listed address {}",
    "target": "asking it for the listed address {}",
    "certificate": "whose certificate has the listed name {}",
    "fingerprint": "with the listed certificate or TLS client hash {}",
}
_IS_RESOLVED = pl.col("relation").is_in(["name", "alias", "answer"])


class Ioc(Signal):
    name, title, signature_id = "ioc", "Listed indicator", 1900009
    finds = "Contact with an address, network, name, certificate or TLS client in the `--ioc` file"
    category = TROJAN
    techniques = ("T1071",)
    subject = "server"
    needs = ("indicators",)
    benign_explanation = (
        "An entry that is out of date, or that names a server shared by many sites."
    )
    view, inbound = "visits", True
    measures = ("flows", "sent", "received")

    # The user asserts that any contact is malicious, so the score depends only on its outcome.
    reached = Limit(0.95, "The score of a local host that reached a listed server")
    tried = Limit(0.85, "Of one that tried to")
    looked_up = Limit(0.6, "Of one that looked a listed name up, with no connection following")
    inbound_answered = Limit(
        0.7, "Of a listed outside address that a local host answered", key="let_in"
    )
    inbound_unanswered = Limit(0.25, "Of one that got no answer", key="knocked")

    def find(self, activity: Activity) -> pl.DataFrame | None:
        assert activity.indicators
        networks, named = activity.indicators.networks, activity.indicators.named
        if not activity.inbound:
            return self._match_contacts(activity.channels, networks, named)
        matches = activity.channels.filter("listed")
        hellos = named.filter(relation="fingerprint").group_by(src_ip="client", dst_ip="server")
        clients = matches.join(
            hellos.agg(indicator=pl.min("domain")), on=["src_ip", "dst_ip"], how="left"
        )
        # A transit flow's hash is reported as a contact.
        has_listed_hash = clients["indicator"].is_not_null() & (not activity.foreign)
        listed_clients = clients.filter(
            is_in_networks(clients["src_ip"], networks) | has_listed_hash
        )
        rows = _sum_matches(
            listed_clients, ["src_ip"], self.inbound_answered, self.inbound_unanswered
        ).with_columns(other_hosts=0, subject=pl.lit("host"), answered="answered_servers")
        if not activity.foreign:
            return rows
        contacts = self._match_contacts(matches.with_columns(server_hosts=1), networks, named)
        contacts = contacts.with_columns(
            subject=pl.lit("server"), answered=pl.lit([], pl.List(str))
        )
        return pl.concat([rows, contacts], how="diagonal_relaxed")

    def _match_contacts(
        self, channels: pl.DataFrame, networks: AddressRanges, named: pl.DataFrame
    ) -> pl.DataFrame:
        channels = channels.drop("domain")
        by_address = channels.filter(is_in_networks(channels["dst_ip"], networks))
        matches = _match_channels(channels, named)
        by_name = matches.filter(relation="name").unique(["channel", "domain"])
        # A conversation is reported indirectly only if nothing matches it directly.
        direct = pl.concat([by_address["channel"], by_name["channel"]]).implode()
        indirect = matches.filter(~pl.col("channel").is_in(direct)).sort("relation", "domain")
        indirect = indirect.unique("channel", keep="first", maintain_order=True).with_columns(
            indicator="domain", domain=pl.when(_IS_RESOLVED).then("used")
        )
        rows = (
            _sum_matches(channels, ["src_ip", key], self.reached, self.tried)
            for channels, key in (
                (by_address, "dst_ip"),
                (by_name, "domain"),
                (indirect.filter(_IS_RESOLVED), "domain"),
                (indirect.filter(~_IS_RESOLVED), "dst_ip"),
            )
        )
        return pl.concat(rows, how="diagonal").with_columns(other_hosts=pl.col("server_hosts") - 1)

    def tell(self, row: Row, target: str) -> str:
        sizes = f"sending {format_bytes(row['sent'])} and receiving {format_bytes(row['received'])}"
        sizes = sizes if row["sent"] or row["received"] else "of unknown size"
        outcome = sizes if row["answered_servers"] else "none getting through"
        traffic = f"{format_count(row['flows'], 'flow')}, {outcome}"
        if row.get("subject") == "host":
            answers = (
                f"; {format_list(row['answered'], 'hosts')} answered" if row["answered"] else ""
            )
            listed = (
                f"has the listed TLS hash {row['indicator']}"
                if row.get("indicator")
                else "is listed"
            )
            return f"{listed}, and contacted {target}: {traffic}{answers}"
        reason = "a listed name" if row["domain"] else "which is listed"
        if row.get("indicator"):
            reason = _REASONS[row["relation"]].format(row["indicator"])
        return f"contacted {target}, {reason}: {traffic}"

    def find_in_aggregates(self, activity: Activity) -> Iterator[Finding]:
        """Find listed names that a host looked up but did not contact, as when they are blocked."""
        assert activity.indicators
        named = activity.indicators.named.filter(_IS_RESOLVED)
        if named.is_empty():
            return
        visits = activity.all_visits if activity.lookups is not None else activity.channels
        followed = _match_channels(visits.drop("domain", strict=False), named)
        pairs = activity.channels.select(client="src_ip", server="dst_ip").unique()
        contacted = named.join(pairs, on=["client", "server"], how="semi")
        # Any flow to a listed address is reported as a contact, whatever name it used.
        reported = pl.concat(
            [
                followed.select("domain", "used", client="src_ip"),
                contacted.filter(relation="answer").select("domain", "client", used="name"),
            ],
            how="diagonal",
        )
        unused = named.join(reported, on=["client", "domain"], how="anti")
        unused = unused.filter(pl.col("last") >= activity.indicators.since).with_columns(
            subject=pl.when(relation="name").then("domain").otherwise("name")
        )
        # A name that matches in several ways is reported once, directly if possible.
        direct = named.filter(relation="name").select("client", "name")
        reported_names = pl.concat([direct, reported.select("client", name="used")])
        indirect = unused.filter(pl.col("relation") != "name")
        indirect = indirect.join(reported_names, on=["client", "name"], how="anti")
        unused = pl.concat([unused.filter(relation="name"), indirect]).sort("relation", "domain")
        unused = unused.join(
            pairs.with_columns(is_contacted=True),
            on=["client", "server"],
            how="left",
            maintain_order="left",
        )
        rows = unused.group_by("client", "subject").agg(
            pl.first("relation", "domain"),
            pl.min("first"),
            pl.max("last"),
            pl.col("is_contacted").any(),
        )
        for host, domain, relation, indicator, first, last, is_contacted in rows.iter_rows():
            target = f"the listed name {domain}, or one below it"
            if relation != "name":
                target = f"{domain}, {_REASONS[relation].format(indicator)}"
            # With Encrypted Client Hello or domain fronting, the flow shows another name.
            outcome = (
                "and contacted its address under another name"
                if is_contacted
                else "with no connection following"
            )
            summary = f"{host} looked up {target}, {outcome}, since {activity.period.clock(first)}."
            selection = Subject("site", domain), Selector(host, ports=(53,), domains=(domain,))
            finding_id, score = compute_short_id(self.name, host, domain), min(self.looked_up, 1)
            yield Finding(
                finding_id,
                self.name,
                *selection,
                score,
                summary,
                first,
                last,
                0,
                score,
                harmless=self.benign_explanation,
                techniques=self.techniques,
            )


def _match_channels(channels: pl.DataFrame, named: pl.DataFrame) -> pl.DataFrame:
    """Join visits to the matches that they used: one address may serve thousands of sites."""
    used = named.select("domain", "relation", used="name", src_ip="client", dst_ip="server")
    matches = channels.join(used.unique(), on=["src_ip", "dst_ip"])
    if "site" not in channels:
        return matches
    has_other_name = ~pl.col("used").str.ends_with(pl.col("site")).fill_null(False)
    return matches.filter(~(pl.col("claimed") & has_other_name))


def _sum_matches(
    matches: pl.DataFrame, key: list[str], reached: float, tried: float
) -> pl.DataFrame:
    return matches.group_by(key).agg(
        pl.sum("flows", "sent", "received"),
        pl.col("^server_hosts$").max(),
        pl.col("^indicator$|^relation$").first(),
        members="channel",
        answered_servers=list_answered_values("dst_ip"),
        score=pl.when(ANSWERED.any()).then(min(reached, 1)).otherwise(min(tried, 1)),
        proven_score=pl.lit(min(reached, tried, 1)),  # padding can change the outcome
    )
