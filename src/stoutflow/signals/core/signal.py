"""The base classes of signals. Reports, alerts, allow rules and the manual derive from them."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import polars as pl

from stoutflow.context.assets import NAT, PROXY
from stoutflow.errors import InputError
from stoutflow.features.channel.activity import Activity, Need, View
from stoutflow.signals.core.finding import Finding, SubjectKind
from stoutflow.signals.core.thresholds import Limit, Weight

Row = Mapping[str, Any]
# Descriptions from Suricata's classification.config, which dashboards group by.
TROJAN, NETWORK_SCAN = "A Network Trojan was detected", "Detection of a Network Scan"
MAX_MISCONFIGURATION_SCORE = 0.3  # low severity: worth repairing, but no intrusion


@dataclass(frozen=True)
class Plot:
    """A finding's chart: for each time bin, the sum of a flow `column`, or the flow count."""

    title: str = "These flows"
    column: str | None = None


class Signal:
    """A detector. A subclass in a module of `stoutflow.signals` runs in every scan.

    Its thresholds are the class's `Limit` and `Weight` attributes.
    """

    name: ClassVar[str]  # in reports and allow rules
    title: ClassVar[str]
    finds: ClassVar[str]  # for the manual
    signature_id: ClassVar[int]  # of its alerts; Suricata's rule sets leave 1900001 and up free
    category: ClassVar[str] = "Potentially Bad Traffic"
    techniques: ClassVar[tuple[str, ...]] = ()  # ATT&CK ids; a row's `techniques` override them
    subject: ClassVar[SubjectKind] = "channel"
    benign_explanation: ClassVar[str] = ""  # the likeliest one
    view: ClassVar[View] = "addresses"
    one_target: ClassVar[bool] = False  # such signals' findings on one target become one finding
    behaviour: ClassVar[str] = ""  # shared by signals that one decision covers; else its name
    needs: ClassVar[tuple[Need, ...]] = ()  # without these it is not run
    outbound: ClassVar[bool] = True  # whether it runs on local clients
    inbound: ClassVar[bool] = False  # and on external clients of local servers
    is_about_victim: ClassVar[bool] = False  # its findings are listed under the victim, as attacks
    measures: ClassVar[tuple[str, ...]] = ()  # columns of `find` that reports keep
    plot: ClassVar[Plot] = Plot()
    others_predicate: ClassVar[str] = "contact this server"  # of the sentence on `other_hosts`
    repeats: ClassVar[
        tuple[str, ...]
    ] = ()  # signals whose stronger findings make its own redundant
    subsumes: ClassVar[tuple[str, ...]] = ()  # signals whose evidence its own score already counts
    circumstantial: ClassVar[bool] = False  # it leads a merged finding only as a last resort
    supporting: ClassVar[bool] = False  # below low severity, it only adds to a host's findings

    def __init__(self, overrides: Mapping[str, object] | None = None) -> None:
        thresholds = self.thresholds()
        for key, value in (overrides or {}).items():
            if key not in thresholds:
                suggestions = difflib.get_close_matches(key, thresholds, n=1) or thresholds
                raise InputError(
                    f"{self.name} has no threshold {key!r}; use {', '.join(suggestions)}"
                )
            if (
                isinstance(value, bool)
                or not isinstance(value, int | float)
                or not abs(value) < 1e15
            ):
                raise InputError(f"the threshold {key} of {self.name} must be a finite number")
            if isinstance(thresholds[key], Limit) and value <= 0:
                raise InputError(f"the threshold {key} of {self.name} must be above 0")
        for key, threshold in thresholds.items():
            value = cast(float, (overrides or {}).get(key, threshold.value))
            setattr(
                self,
                key,
                value if isinstance(threshold, Limit) else replace(threshold, value=value),
            )

    @classmethod
    def thresholds(cls) -> dict[str, Limit | Weight]:
        """Return the declared thresholds by their configuration keys."""
        attributes = (item for base in reversed(cls.__mro__) for item in vars(base).values())
        return {item.key: item for item in attributes if isinstance(item, Limit | Weight)}

    @classmethod
    def get_family(cls) -> str:
        """Return the prefix of finding ids, which all signals with `one_target` share."""
        return "channel" if cls.one_target else cls.name

    def find(self, activity: Activity) -> pl.DataFrame | None:
        """Return one row for each finding of the clients in `activity`, or None for no findings.

        Columns: `src_ip`, `score`, `members` (a list of channels), `other_hosts`, the measures,
        and all that `tell` reads. A row's `subject` overrides the class's, its `domain` makes that
        name the subject, and its `proven_score` is a lower bound under padding.

        It runs on every partition of every scan. So filter `activity.channels` first, return None
        if none remain, and only then call `activity.select_flows`.
        """
        return None

    def find_in_aggregates(self, activity: Activity) -> Iterable[Finding]:
        """Return findings that need no single flows. Called once, for the whole network."""
        return ()

    def tell(self, row: Row, target: str) -> str:
        """Format what the host did, from a row of `find` and a description of its `target`."""
        raise NotImplementedError

    def format_addendum(self, row: Row, target: str) -> str:
        """As `tell`, for a merged finding that another signal leads. Empty if it adds nothing."""
        return self.tell(row, target)

    def get_benign_explanation(self, row: Row) -> str:
        return self.benign_explanation

    @classmethod
    def allow_line(cls, finding: Finding) -> str:
        """Format the narrowest allow rule that hides `finding`."""
        signals = ",".join((cls.name, *finding.also))
        return f"{finding.selector.format_allow_conditions()} signal={signals}"


class ChannelSignal(Signal):
    """For behaviour that is benign if its target is publicly popular or locally prevalent."""

    view, one_target = "targets", True

    popular = Weight(
        -5.0, "Public lists know the site, and something vouches for its name", key="famous"
    )
    prevalent_server = Weight(-2.0, "Many local hosts use the target", key="shared_server")
    prevalent_subnet = Weight(
        -1.5, "Many use its neighbours, as with a large provider", key="familiar_network"
    )
    gateway = Weight(
        -1.5, "The host is a NAT gateway, or a proxy on the web's ports", key="many_users"
    )

    def score_reputation(self, popularity: pl.Expr | None = None) -> pl.Expr:
        is_web = pl.col("dst_port").is_in([80, 443]).fill_null(False)
        if popularity is None:
            # A domain in the top million can be bought or compromised, so it needs other clients.
            is_uncorroborated = (pl.col("popularity") < 1) & (pl.col("server_hosts") == 1)
            is_uncorroborated &= pl.col("domain").is_not_null()
            # A rare port adds as much by itself.
            discount = 0.4 * is_uncorroborated * (1 - pl.col("port_rarity"))
            popularity = pl.col("popularity") * (1 - discount)
        return (
            self.popular(popularity)
            + self.prevalent_server(get_effective_prevalence())
            + self.prevalent_subnet(pl.col("subnet_prevalence") * ~pl.col("inside"))
            + self.gateway(pl.col(NAT) | (pl.col(PROXY) & is_web))
        )


def get_effective_prevalence() -> pl.Expr:
    """Return `prevalence`, which does not count for an unnamed external server on a rare port."""
    is_unnamed = pl.col("domain").is_null() & ~pl.col("inside")
    return pl.col("prevalence") * (1 - is_unnamed * pl.col("port_rarity"))


def is_p2p_peer() -> pl.Expr:
    """Whether the server may be a peer of a peer-to-peer client: unnamed, on a high port."""
    return pl.col("is_peer")


def each_channel(channels: pl.DataFrame, **columns: pl.Expr) -> pl.DataFrame:
    """Return rows for `find` in which each channel is a finding."""
    other_hosts = pl.col("server_hosts") - 1
    return channels.with_columns(
        members=pl.concat_list("channel"), other_hosts=other_hosts, **columns
    )
