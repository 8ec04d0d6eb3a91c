"""The hostnames of servers, and which name each flow used. Names are attacker-controlled text."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from stoutflow.flows.encoding import TEXT, decode_text, get_code, hash_codes
from stoutflow.flows.events import NAME_KINDS, NO_NAME, explode_answers
from stoutflow.flows.networks import is_private
from stoutflow.flows.schema import END_SECONDS, OUTCOME, START_SECONDS
from stoutflow.flows.sorting import Runs, argsort_by, is_value_change, sort_by_keys

# Stands for a resolver or proxy whose own log does not give its address.
UNNAMED_SERVER = "127.0.0.1"
# Requests this close together are one contact, and two logs' clocks may differ by as much.
CLOCK_TOLERANCE_SECONDS = 2.0
_MAX_EVENT_DELAY_SECONDS = 7200  # after the end of the flow that carried the event
_PORT_REUSE_SECONDS = 300  # an idle gap after which events on one port are a new connection

# The names under which a client knew a server. `dst_ip` is null for a lookup that gave no address.
# A row with a `process` has the `dst_port` that the program connected to, or a name it looked up.
HOSTNAME_SCHEMA = pl.Schema(
    {
        "src_ip": TEXT,
        "dst_ip": TEXT,
        "dst_port": pl.UInt16(),
        "name": TEXT,
        "process": TEXT,
        "is_answer": pl.Boolean(),  # DNS gave the address for the name
        "is_claim": pl.Boolean(),  # it is from a Host header or a certificate, which prove nothing
        "count": pl.Int64(),
        "first": pl.Float64(),
        "last": pl.Float64(),
    }
)
HOSTNAME_KEY = ("src_ip", "dst_ip", "dst_port", "name", "process", "is_answer", "is_claim")
PAIR_KEY = get_code("src_ip") * (1 << 32) + get_code("dst_ip")
_IS_NAME_KIND = (pl.col("kind").to_physical() < len(NAME_KINDS)).fill_null(False)
IS_REQUEST = _IS_NAME_KIND & (pl.col("name_source") != "certificate")
_FIVE_TUPLE = ("src_ip", "src_port", "dst_ip", "dst_port", "proto")
_CONNECTION_KEY = hash_codes(PAIR_KEY, "src_port", "dst_port", "proto")


@dataclass(frozen=True)
class HostnameIndex:
    """Rows of HOSTNAME_SCHEMA with decoded text."""

    table: pl.DataFrame = field(
        default_factory=lambda: decode_text(pl.DataFrame(schema=HOSTNAME_SCHEMA))
    )

    @classmethod
    def from_rows(cls, rows: pl.DataFrame) -> HostnameIndex:
        """Merge rows of HOSTNAME_SCHEMA. An unanswered lookup is dropped if another succeeded."""
        is_inbound = ~is_private(rows["src_ip"].fill_null(UNNAMED_SERVER)) & is_private(
            rows["dst_ip"].fill_null("0.0.0.0")
        )
        rows = decode_text(merge_hostname_rows(mark_claims(rows, is_inbound)))
        is_lookup = pl.col("dst_ip").is_null() & pl.col("process").is_null()
        answered = rows.filter("is_answer")
        unanswered = rows.filter(is_lookup).join(answered, on=["src_ip", "name"], how="anti")
        is_address = pl.col("name").str.contains(NO_NAME).fill_null(False)
        return cls(pl.concat([rows.filter(~is_lookup), unanswered]).filter(~is_address))

    @property
    def names(self) -> pl.DataFrame:
        return self.table.filter(pl.col("process").is_null(), pl.col("name").is_not_null())

    def get_processes(
        self, host: str, servers: Collection[str], ports: Collection[int], domains: Collection[str]
    ) -> tuple[str, ...]:
        """Return the programs that made such connections, or else lookups, busiest first."""
        if not self.table["process"].count():
            return ()
        processes = self.table.drop_nulls("process").filter(src_ip=host)
        rows = processes.filter(pl.col("dst_ip").is_in(servers), pl.col("name").is_null())
        rows = rows.filter(pl.col("dst_port").is_in(ports)) if ports else rows
        lookups = processes.join(match_domains(processes["name"], domains), on="name", how="semi")
        # One system service sends all queries to the resolver, so its connections identify nothing.
        if rows.is_empty() or (lookups.height and set(ports) == {53}):
            rows = lookups
        counts = rows.group_by("process").agg(pl.sum("count"))
        return tuple(counts.sort(-pl.col("count"), "process")["process"])

    def get_names(self, pairs: Iterable[tuple[str, str]]) -> dict[tuple[str, str], tuple[str, ...]]:
        """Map (client, server) pairs to the client's names for the server, or else other clients'.

        The most frequent name comes first. Claims, and pairs without a name, are omitted.
        """
        if self.table.is_empty():
            return {}
        pair_columns = ["src_ip", "dst_ip"]
        rows = pl.DataFrame(list(set(pairs)), dict.fromkeys(pair_columns, pl.String), orient="row")
        names = self.names.filter(
            pl.col("dst_ip").is_in(rows["dst_ip"].implode()), pl.col("is_claim").ne_missing(True)
        )
        for keys, how in ((["dst_ip"], "inner"), (pair_columns, "left")):
            counts = names.group_by(*keys, "name").agg(pl.sum("count"))
            ranked = counts.sort("count", "name", descending=[True, False])
            rows = rows.join(ranked.group_by(keys).agg("name"), on=keys, how=how)  # type: ignore[arg-type]
        rows = rows.select(*pair_columns, pl.coalesce("name_right", "name"))
        return {(client, server): tuple(names) for client, server, names in rows.iter_rows()}

    def get_claimed_names(
        self, pairs: Iterable[tuple[str, str]]
    ) -> dict[tuple[str, str], tuple[str, ...]]:
        """Map (client, server) pairs to the claims in their own flows, most frequent first."""
        pair_columns = ["src_ip", "dst_ip"]
        rows = pl.DataFrame(list(set(pairs)), dict.fromkeys(pair_columns, pl.String), orient="row")
        claims = self.names.filter("is_claim").join(rows, on=pair_columns)
        ranked = claims.sort("count", "name", descending=[True, False])
        names = ranked.group_by(pair_columns).agg("name")
        return {(client, server): tuple(names) for client, server, names in names.iter_rows()}


def mark_claims(rows: pl.DataFrame, is_inbound: pl.Series) -> pl.DataFrame:
    """An external client may send any name to a local server, in a TLS hello too."""
    is_claim = pl.col("is_claim").fill_null(False) | (is_inbound & ~rows["is_answer"])
    return rows.with_columns(is_claim=is_claim)


def merge_hostname_rows(rows: pl.DataFrame, *extra_keys: str) -> pl.DataFrame:
    groups = rows.group_by(*HOSTNAME_KEY, *extra_keys)
    return groups.agg(pl.sum("count"), pl.min("first"), pl.max("last"))


def list_lookup_hostnames(lookups: pl.DataFrame) -> pl.DataFrame:
    """Convert lookups with `answers`, `count`, `first` and `last` to HOSTNAME_SCHEMA."""
    rows = lookups.group_by("src_ip", "name", "answers").agg(
        pl.col("count").cast(pl.Int64).sum(), pl.min("first"), pl.max("last")
    )
    answered = explode_answers(rows).with_columns(is_answer=True)
    unanswered = rows.filter(pl.col("answers").is_null()).with_columns(is_answer=False)
    tables = [pl.DataFrame(schema=HOSTNAME_SCHEMA), answered, unanswered.drop("answers")]
    return pl.concat(tables, how="diagonal")


def list_event_hostnames(events: pl.DataFrame) -> pl.DataFrame:
    """Convert events to HOSTNAME_SCHEMA, except for the names and answers of lookups."""
    rows = events.with_columns(
        is_answer=False, count=pl.lit(1, pl.Int64), first=START_SECONDS, last=START_SECONDS
    )
    names = rows.filter(pl.col("kind") != "dns").drop_nulls("name").drop("dst_port", "process")
    names = names.with_columns(
        is_claim=(pl.col("kind") == "http") | (pl.col("name_source") == "certificate")
    )
    tables = [pl.DataFrame(schema=HOSTNAME_SCHEMA), names, rows.drop_nulls("process")]
    return pl.concat(tables, how="diagonal").select(HOSTNAME_SCHEMA.names())


def is_under_domains(name: str, domains: Iterable[str]) -> bool:
    return any(name == domain or name.endswith(f".{domain}") for domain in domains)


def list_name_suffixes(names: pl.Series) -> pl.DataFrame:
    """Return each distinct `name` with each suffix (`tail`) and the label index it starts `at`."""
    labels = pl.col("name").str.split(".")
    rows = names.drop_nulls().unique().cast(pl.String).to_frame("name")
    rows = rows.with_columns(at=pl.int_ranges(labels.list.len())).explode("at")
    return rows.with_columns(tail=labels.list.slice("at").list.join("."))


def match_domains(names: pl.Series, domains: Iterable[str]) -> pl.DataFrame:
    """Return each distinct `name` that is under any of `domains`, with the closest `domain`."""
    is_match = pl.col("tail").is_in(pl.Series(list(domains), dtype=pl.String).implode())
    matches = list_name_suffixes(names).filter(is_match)
    closest = matches.group_by("name").agg(domain=pl.col("tail").min_by("at"))
    return closest.cast({"name": names.dtype})


def assign_events(flows: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Add `row`: the latest flow to start on the event's five-tuple, or null if there is none."""
    if flows.is_empty() or events.is_empty():
        return events.with_columns(row=pl.lit(None, pl.UInt32))
    starts = flows.select(key=_CONNECTION_KEY, time=START_SECONDS - CLOCK_TOLERANCE_SECONDS)
    merged = pl.concat([starts, events.select(key=_CONNECTION_KEY, time=START_SECONDS)])
    # In this order an event's flow is the last flow before it, which is faster than an as-of join.
    order = argsort_by(*merged.rechunk())
    is_flow, keys = order < flows.height, merged["key"].to_numpy().take(order)
    latest = np.maximum.accumulate(np.arange(len(order)) * is_flow)
    has_flow = ~is_flow & is_flow[latest] & (keys[latest] == keys)
    indices = np.full(events.height, -1)
    indices[order[has_flow] - flows.height] = order[latest[has_flow]]
    rows = pl.Series(indices).cast(pl.UInt32, strict=False)
    deadlines = flows.select(END_SECONDS + _MAX_EVENT_DELAY_SECONDS).to_series().gather(rows)
    return events.with_columns(row=pl.when(deadlines >= START_SECONDS).then(rows))


def add_unlogged_flows(
    flows: pl.DataFrame, events: pl.DataFrame, scope: pl.Expr = PAIR_KEY
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Append a flow without sizes for each connection that only `events` show, and assign them.

    So DNS or TLS logs can be scanned alone, and a connection that is still open is seen. Events
    that share their `scope` key with a logged flow are skipped.
    """
    flows = flows.with_columns(logged=True)
    orphans = events.with_row_index().filter(pl.col("row").is_null(), IS_REQUEST)
    if orphans.height:
        keys = flows.select(scope).to_series()
        logged = keys.filter(keys.is_in(orphans.select(scope.implode()).to_series()))
        orphans = orphans.filter(~scope.is_in(logged.implode()))
    if orphans.is_empty():
        return flows, events
    orphans = orphans.with_columns(key=_CONNECTION_KEY).sort("key", "start", "name")
    is_first = pl.col("key").ne_missing(pl.col("key").shift()) | pl.col("src_port").is_null()
    is_first |= START_SECONDS.diff() > _PORT_REUSE_SECONDS
    orphans = orphans.with_columns(row=is_first.cum_sum() - 1 + flows.height)
    unlogged = orphans.group_by("row", maintain_order=True).agg(
        pl.col(*_FIVE_TUPLE, "start", "origin_id").first(),
        duration=START_SECONDS.last() - START_SECONDS.first(),
        outcome=pl.lit("unknown", OUTCOME),
        logged=False,
    )
    rows = events["row"].clone().scatter(orphans["index"], orphans["row"])
    return pl.concat([flows, unlogged.drop("row")], how="diagonal"), events.with_columns(rows)


def attach_request_names(flows: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
    """Add these columns to `flows`, from the `events` that are assigned to them:

    protocol     the kind of its events; null if it has none
    name_source  whether they gave a "name", an "address" or "nothing"
    name         the name that the client gave the server; behind a proxy it may be an address
    requests     the number of distinct times at which it had events
    last_event   the time of its last event
    """
    protocol, source = pl.col("protocol"), pl.col("name_source")
    requests = events.select(
        "row", "name", "name_source", protocol="kind", last_event=START_SECONDS
    ).filter(events.select(IS_REQUEST & pl.col("row").is_not_null()).to_series())
    # Nearly every flow has at most one event, and needs no sorting.
    rows = requests["row"].to_numpy()
    is_only = pl.Series(np.bincount(rows)[rows] == 1)
    # A proxy connects to the target of CONNECT, whatever the hello inside claims.
    priority = pl.when(protocol == "connect").then(0).when(source == "name").then(1).otherwise(2)
    several = requests.filter(~is_only).with_columns(
        tick=pl.col("last_event") // CLOCK_TOLERANCE_SECONDS
    )
    several = sort_by_keys(several, "row", "last_event", pl.col("name").hash() // (1 << 48))
    runs = Runs(several, "row")
    is_new_contact = is_value_change("row") | is_value_change("tick")
    merged = several.drop("tick")[runs.argmax(2 - priority)].with_columns(
        runs.reduce(np.maximum, "last_event"),
        requests=runs.reduce(np.add, is_new_contact.cast(pl.UInt32)),
    )
    requests = pl.concat(
        [requests.filter(is_only).with_columns(requests=pl.lit(1, pl.UInt32)), merged]
    )
    names_server = ((source == "name") & (protocol != "dns")) | (protocol == "connect")
    requests = requests.with_columns(pl.when(names_server).then("name")).rechunk()
    indices = pl.Series(dtype=pl.UInt32).clear(flows.height)
    indices.scatter(requests["row"], pl.int_range(requests.height, dtype=pl.UInt32, eager=True))
    return flows.hstack(requests.drop("row").select(pl.all().gather(indices)))


def attach_answer_names(
    rows: pl.DataFrame,
    answers: pl.DataFrame,
    time: pl.Expr = START_SECONDS,
    scope: pl.Expr = PAIR_KEY,
) -> pl.DataFrame:
    """Fill null names from the latest earlier answer with the same `scope` key."""
    earlier = answers.select("name", key=scope, time=time - CLOCK_TOLERANCE_SECONDS)
    return _fill_names(rows, pl.col("name").is_null(), earlier, "backward", time, scope)


def attach_nearest_names(
    rows: pl.DataFrame, answers: pl.DataFrame, time: pl.Expr = START_SECONDS
) -> pl.DataFrame:
    """Name rows without events by the nearest answer or TLS hello of their address pair."""
    protocol, source = pl.col("protocol"), pl.col("name_source")
    hellos = rows.filter(protocol.is_in(["tls", "quic"]), source == "name")
    nearby = pl.concat(table.select("name", key=PAIR_KEY, time=time) for table in (answers, hellos))
    proxies = rows.filter(protocol == "connect").select(PAIR_KEY.implode()).to_series()
    # One hello with a name must not name the many that were sent without one.
    is_unnamed = pl.col("name").is_null() & source.is_null() & ~PAIR_KEY.is_in(proxies)
    return _fill_names(rows, is_unnamed, nearby, "nearest", time, PAIR_KEY)


def _fill_names(
    rows: pl.DataFrame,
    predicate: pl.Expr,
    names: pl.DataFrame,
    strategy: str,
    time: pl.Expr,
    scope: pl.Expr,
) -> pl.DataFrame:
    if names.is_empty():
        return rows
    unnamed = rows.lazy().with_row_index().filter(predicate).select("index", key=scope, time=time)
    targets = unnamed.collect(engine="in-memory")
    names = names.filter(pl.col("key").is_in(targets["key"].unique().implode()))
    targets = targets.filter(pl.col("key").is_in(names["key"].unique().implode()))
    matches = targets.sort("time").join_asof(
        names.sort("time", "name"),
        on="time",
        by="key",
        strategy=strategy,  # type: ignore[arg-type]
        check_sortedness=False,
    )
    return rows.with_columns(rows["name"].clone().scatter(matches["index"], matches["name"]))


def match_flow_domains(
    flows: pl.DataFrame, events: pl.DataFrame, hostnames: HostnameIndex, domains: Sequence[str]
) -> pl.Series:
    """Return for each named flow a name under `domains` that it used or looked up, or null."""
    result = pl.Series(dtype=pl.String).clear(flows.height)
    if not domains:
        return result
    # A flow without a name of its own takes the server's most frequent one.
    names = hostnames.names.filter(pl.col("dst_ip").is_in(flows["dst_ip"].implode()))
    names = names.group_by("dst_ip", "name").agg(pl.sum("count")).sort("count", "name")
    rows = flows.with_row_index("row").join(
        names.group_by("dst_ip").agg(usual=pl.last("name")), on="dst_ip", how="left"
    )
    is_unnamed = pl.col("name_source").is_null() & pl.col("name").is_null()
    used = rows.select("row", name=pl.when(is_unnamed).then("usual").otherwise("name"))
    candidates = pl.concat([used, events.filter(kind="dns").select("row", "name")]).drop_nulls()
    matches = candidates.join(match_domains(candidates["name"], domains), on="name", how="semi")
    first_names = matches.group_by("row").agg(pl.min("name"))
    return result.scatter(first_names["row"], first_names["name"])
