"""Summarizing groups of flows as conversations, one partition at a time.

A partition holds every flow of its address pairs, so its conversations are complete, and only the
most active ones need to be kept.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields

import polars as pl

from stoutflow.analysis.traffic import Conversation, Flow, Service, Traffic
from stoutflow.features.channel.conversations import CONVERSATION_KEY, SERVICE_KEY
from stoutflow.flows.aggregates import FlowPartition
from stoutflow.flows.attempts import is_attempt, is_failure
from stoutflow.flows.direction import IS_ICMP, is_group_address
from stoutflow.flows.hostnames import HostnameIndex, match_flow_domains
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.period import Period, build_timeline
from stoutflow.flows.schema import START_SECONDS

TOTALS = ("flows", "failures", "sent", "received")
_KEY = ("group", *CONVERSATION_KEY)
_PAIR = ("src_ip", "dst_ip")
_FLOW_FIELDS = [field.name for field in fields(Flow)]


@dataclass(frozen=True)
class Limits:
    conversations: int  # of each group, and as many services
    flows: int  # of each conversation


def prepare_flows(
    partition: FlowPartition, hostnames: HostnameIndex, domains: Sequence[str]
) -> pl.DataFrame:
    """Select the columns of a conversation. The caller adds a `group` to those to be summarized.

    `domain` is the flow's name, or one that it looked up, if that is under any of `domains`.
    """
    flows, events = partition.attach_names()
    return flows.select(
        *_PAIR,
        *("proto", "src_port", "duration", "packets", "outcome", "origin_id"),
        domain=match_flow_domains(flows, events, hostnames, domains),
        dst_port=pl.when(~IS_ICMP).then("dst_port"),  # an ICMP code is no service
        start=START_SECONDS,
        sent=pl.col("src_bytes").fill_null(0),
        received=pl.col("dst_bytes").fill_null(0),
        attempt=is_attempt(),
        # No reply is expected to a broadcast or an ICMP error.
        failed=is_failure() & is_attempt(),
    )


def count_pairs(flows: pl.DataFrame, local: LocalNetworks) -> pl.DataFrame:
    """Return the `flows` of each client to each server, and whether the client is `local`."""
    is_contact = pl.col("attempt") | is_group_address(pl.col("dst_ip"))
    pairs = flows.select(*_PAIR, "attempt").filter(is_contact).group_by(_PAIR).len("flows")
    return _copy_text(pairs).with_columns(local=local.holds(pairs["src_ip"]))


@dataclass(frozen=True)
class TrafficAggregate:
    """Summaries of the flows of some address pairs. Those of different pairs can be merged."""

    conversations: pl.DataFrame  # the most active of each group
    services: pl.DataFrame
    bins: pl.DataFrame
    users: pl.DataFrame  # the number of local hosts that contact each server

    @classmethod
    def from_flows(
        cls, flows: pl.DataFrame, pairs: pl.DataFrame, period: Period, limits: Limits
    ) -> TrafficAggregate:
        """`flows` are from `prepare_flows`, and `pairs` are those of the whole partition."""
        flows = flows.with_columns(bin=period.get_bin(pl.col("start")))
        totals = flows.group_by(_KEY).agg(
            pl.sum("sent", "received"),
            flows=pl.len().cast(pl.Int64),
            failures=pl.col("failed").cast(pl.Int64).sum(),
        )
        active = _add_details(select_most_active(totals, limits.conversations), flows, limits.flows)
        bins = flows.group_by("group", "bin").len()
        return cls(_copy_text(active), _copy_text(_sum_services(totals)), bins, pairs).with_users(
            pairs.filter("local")
        )

    @classmethod
    def from_contacts(cls, contacts: pl.DataFrame, period: Period) -> TrafficAggregate:
        """Summarize a state's hourly contacts, which have no single flows."""
        bins = contacts.group_by(*_KEY, bin=period.get_bin(pl.col("first"))).agg(
            len=pl.sum("flows")
        )
        gap = (pl.max("last") - pl.min("first")) / (pl.sum("flows") - 1)
        totals = contacts.group_by(_KEY).agg(
            pl.sum(*TOTALS),
            first_seen=pl.min("first"),
            last_seen=pl.max("end"),
            usual_gap=pl.when(pl.sum("flows") >= 3).then(gap),
        )
        rows = totals.join(bins.group_by(_KEY).agg("bin", "len"), on=_KEY, nulls_equal=True)
        group_bins = bins.group_by("group", "bin").agg(pl.sum("len"))
        return cls(
            rows.with_columns(first_flows=[]), _sum_services(totals), group_bins, pl.DataFrame()
        )

    def with_users(self, local_pairs: pl.DataFrame) -> TrafficAggregate:
        """`local_pairs` are the distinct pairs of a local client and a server."""
        flags = local_pairs.select(*_PAIR, local=True)
        rows = self.conversations.drop("local", strict=False).join(flags, on=_PAIR, how="left")
        return TrafficAggregate(
            rows, self.services, self.bins, flags.group_by("dst_ip").len("users")
        )

    @classmethod
    def merge(cls, aggregates: Iterable[TrafficAggregate], limits: Limits) -> TrafficAggregate:
        remaining = iter(aggregates)
        merged = next(remaining)
        users = [merged.users]
        for other in remaining:
            users.append(other.users)
            if sum(map(len, users)) > 2 * len(users[0]):
                users = [pl.concat(users).group_by("dst_ip").sum()]
            merged = cls(
                select_most_active(
                    pl.concat([merged.conversations, other.conversations]), limits.conversations
                ),
                pl.concat([merged.services, other.services]).group_by("group", *SERVICE_KEY).sum(),
                pl.concat([merged.bins, other.bins]).group_by("group", "bin").sum(),
                merged.users,
            )
        return cls(
            merged.conversations,
            merged.services,
            merged.bins,
            pl.concat(users).group_by("dst_ip").sum(),
        )

    def build_traffic(
        self, limits: Limits, hostnames: HostnameIndex, get_owner: Callable[[str], str | None]
    ) -> dict[int, Traffic]:
        """Map each group that has flows to its traffic."""
        rows = select_most_active(
            self.conversations.join(self.users, on="dst_ip", how="left"), limits.conversations
        )
        rows = rows.with_columns(
            other_hosts=pl.col("users").fill_null(0) - pl.col("local").fill_null(False)
        )
        names = hostnames.get_names(rows.select(_PAIR).iter_rows())

        def list_conversations(group: int) -> Iterable[Conversation]:
            for row in rows.filter(group=group).iter_rows(named=True):
                client, server = row["src_ip"], row["dst_ip"]
                yield Conversation(
                    client,
                    server,
                    row["proto"],
                    row["dst_port"],
                    **{name: row[name] for name in (*TOTALS, "first_seen", "last_seen")},
                    usual_gap=row["usual_gap"],
                    other_hosts=row["other_hosts"],
                    timeline=build_timeline(row["bin"], row["len"]),
                    first_flows=tuple(Flow(**flow) for flow in row["first_flows"]),
                    names=names.get((client, server), ()),
                    server_owner=get_owner(server),
                    client_owner=get_owner(client),
                )

        traffic = {}
        for (group,), services in self.services.partition_by("group", as_dict=True).items():
            bins = self.bins.filter(group=group)
            active = select_most_active(services, limits.conversations, SERVICE_KEY).drop("group")
            traffic[group] = Traffic(
                **services.select(TOTALS).sum().row(0, named=True),
                timeline=build_timeline(bins["bin"].to_list(), bins["len"].to_list()),
                service_count=len(services),
                services=tuple(
                    Service(**row) for row in active.rename({"dst_port": "port"}).to_dicts()
                ),
                conversation_count=int(services["conversations"].sum()),
                conversations=tuple(list_conversations(group)),
            )
        return traffic


def select_most_active(
    rows: pl.DataFrame, max_count: int, tie_break: tuple[str, ...] = CONVERSATION_KEY
) -> pl.DataFrame:
    """Select each group's rows with the most flows, and then bytes, in that order."""
    ranked = rows.sort(-pl.col("flows"), -(pl.col("sent") + pl.col("received")), *tie_break)
    return ranked.filter(pl.int_range(pl.len()).over("group") < max_count)


def _sum_services(conversations: pl.DataFrame) -> pl.DataFrame:
    return conversations.group_by("group", *SERVICE_KEY).agg(
        pl.sum(*TOTALS), conversations=pl.len()
    )


def _add_details(
    conversations: pl.DataFrame, flows: pl.DataFrame, max_flow_count: int
) -> pl.DataFrame:
    conversations, start = conversations.with_row_index("row"), pl.col("start")
    flows = flows.join(conversations.select("row", *_KEY), on=_KEY, nulls_equal=True)
    times = flows.group_by("row").agg(
        first_seen=start.min(),
        last_seen=(start + pl.col("duration").fill_null(0)).max(),
        usual_gap=pl.when(pl.len() >= 3).then(start.sort().diff().median()),
    )
    bins = flows.group_by("row", "bin").len().group_by("row").agg("bin", "len")
    earliest = flows.filter(start.rank("min").over("row") <= max_flow_count).sort(_FLOW_FIELDS)
    earliest = _copy_text(
        earliest.group_by("row").head(max_flow_count).select("row", *_FLOW_FIELDS)
    )
    lists = earliest.group_by("row").agg(first_flows=pl.struct(_FLOW_FIELDS))
    rows = (
        conversations.join(times, on="row").join(bins, on="row").join(lists, on="row", how="left")
    )
    return rows.with_columns(pl.col("first_flows").fill_null([])).drop("row")


def _copy_text(frame: pl.DataFrame) -> pl.DataFrame:
    """A view of a partition's text would keep all of it in memory."""
    return frame.with_columns(pl.col(pl.String) + "")
