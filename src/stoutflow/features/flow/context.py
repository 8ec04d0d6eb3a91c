"""A flow's features: its own, and those of its conversation, its channel and the network."""

from collections.abc import Collection

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.features.flow import windows
from stoutflow.features.flow.basic import RAW_SIZES, select_raw_sizes
from stoutflow.features.flow.prevalence import (
    SERVER_PORT,
    SUBNET_COLUMNS,
    NetworkPrevalence,
    add_subnet_keys,
    expand_to_windows,
    get_key_expressions,
)
from stoutflow.features.flow.registry import (
    CHANNEL,
    CONVERSATION,
    FEATURES,
    INTRINSIC,
    MAX_DELAY_SECONDS,
    MAX_OUTBREAK_HOSTS,
    SITE,
    SUPERSEDED,
    UNKNOWN,
)
from stoutflow.features.flow.sites import site_features
from stoutflow.flows.direction import (
    IS_LOOKUP,
    IS_TCP,
    compute_direction_confidence,
    is_group_address,
)
from stoutflow.flows.sorting import Runs, is_value_change, sort_by_keys

_CONVERSATION_NAMES = (*CONVERSATION, *SUPERSEDED)
# Without a state or flags from the exporter, only the ports may identify the client. The same holds
# if it logs each direction separately, since both then have the same flags.
_NO_HANDSHAKE = ~pl.col("state").str.contains("[A-Za-z]").fill_null(False) & ~(
    IS_TCP & pl.col("outcome").is_in(["closed", "reset", "refused"])
)
_MAX_STEADY_SERVER_COUNT = 4
_MAX_RARE_CLIENT_COUNT, _MIN_STEADY_REACH, _MIN_STEADY_CONTACTS_PER_HOUR = 3, 0.5, 2.0
_MAX_RETRY_SECONDS = 65  # a connection from the same source port within this is the same attempt
_CHANNEL_STRIDE_SECONDS = 1 << 40  # packs a channel and a time into one sort key


def compute_flow_features(
    flows: pl.DataFrame, crowd: NetworkPrevalence, names: Collection[str] = FEATURES
) -> pl.DataFrame:
    """Return RAW, at least the non-DERIVED `names`, and the columns for their bounds, row for row.

    `flows` must include all flows of each of its clients.
    """
    base = flows.select(
        *select_raw_sizes(),
        tcp=IS_TCP,
        udp=pl.col("proto") == "udp",
        port=SERVER_PORT,
        lookup=IS_LOOKUP,  # stored models depend on its definition
        failed=pl.col("outcome").is_in(["unanswered", "refused"]),
        from_local=crowd.local.holds(flows["src_ip"]),
        to_local=crowd.local.holds(flows["dst_ip"]),
        to_group=is_group_address(pl.col("dst_ip")),
        tiebreak=pl.col("src_port").fill_null(0),
        **get_key_expressions(crowd.pane),
        **site_features(flows),
    ).with_row_index("row")
    is_ambiguous = _is_direction_ambiguous(flows).alias("direction_ambiguous")
    features = base.select(*RAW_SIZES, pl.col(*INTRINSIC, *SITE).cast(pl.Float32), is_ambiguous)
    base = base.with_columns(flows["dst_ip"])
    if set(names) & set(CHANNEL):
        extra = flows.select("proto", "src_port", no_handshake=_NO_HANDSHAKE | crowd.one_way)
        # A flow with no logged sizes is neither unanswered nor a repeat of the previous size.
        sizes = (
            pl.when(flows[f"{end}_bytes"].is_null()).then(UNKNOWN).otherwise(name).alias(name)
            for end, name in (("src", "sent"), ("dst", "received"))
        )
        channel_input = base.with_columns(is_ambiguous, *extra, *sizes)
        features = features.hstack(_compute_channel_features(channel_input, crowd))
    else:
        features = features.with_columns(delay_sensitive=True, channel_ambiguous=True)
    if set(names) & set(_CONVERSATION_NAMES):
        features = features.hstack(_compute_conversation_features(base, crowd))
    return features


def _is_direction_ambiguous(flows: pl.DataFrame) -> pl.Series:
    """Whether the source port looks like a server's, so only a handshake identifies the client."""
    endpoints = flows.select(
        "src_ip",
        "dst_ip",
        "proto",
        "src_port",
        dst_port=pl.lit(65535, pl.UInt16),
        src_flags=pl.lit(None, pl.UInt8),
        dst_flags=pl.lit(None, pl.UInt8),
        opened=False,
        one_way=True,
    )
    return endpoints.select(compute_direction_confidence() < 0).to_series()


def _compute_conversation_features(
    base: pl.DataFrame, prevalence: NetworkPrevalence
) -> pl.DataFrame:
    base = _add_channel_key(base, pl.col("service"))
    base = base.hstack(_compute_concurrency(base, pl.col("client"), pl.col("lookup")))
    rows, runs, identifiers = _sort_into_runs(base, "failed", "company")
    # Gaps are clipped to the window, so that they do not depend on the input's length.
    elapsed = pl.when(~is_value_change("channel")).then(pl.col("time").diff())
    gap = elapsed.fill_null(prevalence.pane).clip(0, prevalence.pane).cast(pl.Float32)
    gaps = rows.select("run", gap_before=gap, gap_after=gap.shift(-1, fill_value=prevalence.pane))
    gaps = gaps[_invert_permutation(rows["row"])]
    rows = rows.with_columns(key=pl.col("channel_offset") + pl.col("pane"))
    columns = rows.select("key", "time", "failed", "company", "sent", "received")
    values = windows.compute_conversation_statistics(runs.starts, *map(pl.Series.to_numpy, columns))
    statistics = pl.DataFrame(values, schema=windows.CONVERSATION_STATISTICS, orient="row")
    aggregates = _add_conversation_context(identifiers.hstack(statistics), prevalence)
    names = [name for name in _CONVERSATION_NAMES if name in aggregates and name not in base]
    features = base.hstack(gaps).hstack(aggregates.select(names).cast(pl.Float32)[gaps["run"]])
    return features.select(pl.col(_CONVERSATION_NAMES).cast(pl.Float32))


def _add_channel_key(base: pl.DataFrame, service: pl.Expr) -> pl.DataFrame:
    channel = ((pl.col("client") + service).hash() + pl.col("server")).hash()
    return base.with_columns(channel=channel)


def _sort_into_runs(base: pl.DataFrame, *columns: str) -> tuple[pl.DataFrame, Runs, pl.DataFrame]:
    """Sort by channel and time; return the rows, their runs of one bucket, and each run's keys."""
    rows = base.select("row", "channel", "pane", "time", "tiebreak", "sent", "received", *columns)
    is_new_channel = is_value_change("channel")
    rows = sort_by_keys(rows, "channel", "time", "tiebreak").with_columns(
        run=(is_new_channel | is_value_change("pane")).cum_sum() - 1,
        channel_offset=is_new_channel.cum_sum().cast(pl.Int64) * _CHANNEL_STRIDE_SECONDS,
    )
    runs = Runs(rows, "run")
    identifiers = base.select("client", "server", "service", "pane", "to_local", "dst_ip")
    return rows, runs, add_subnet_keys(identifiers[rows["row"].gather(runs.starts)])


def _invert_permutation(rows: pl.Series) -> NDArray[np.uint32]:
    inverse = np.empty(len(rows), np.uint32)
    inverse[rows.to_numpy()] = np.arange(len(rows))
    return inverse


def _compute_concurrency(base: pl.DataFrame, host: pl.Expr, is_ignored: pl.Expr) -> pl.DataFrame:
    """Return each flow's count of concurrent flows of its `host`, and seconds to the nearest."""
    rows = base.select("row", host.alias("host"), "server", "time", is_ignored)
    rows = sort_by_keys(rows, "host", "time")
    counts, distances = windows.compute_concurrency(*map(pl.Series.to_numpy, rows.drop("row")))
    concurrency = pl.DataFrame({"company": counts, "nearest_other": distances})
    return concurrency[_invert_permutation(rows["row"])]


def _add_conversation_context(table: pl.DataFrame, prevalence: NetworkPrevalence) -> pl.DataFrame:
    """Add rates and prevalence to `table`, which has one row per conversation and bucket."""
    table = table.with_columns(
        server_clients=prevalence.get_client_counts("server", table),
        in_network=prevalence.get_client_counts("network", table),
        port_clients=prevalence.get_client_counts("service", table),
    )
    table = table.join(prevalence.buckets, on="pane", how="left", maintain_order="left")
    observed = pl.col("observed")
    block_clients = prevalence.get_client_counts("block", table).zip_with(
        table["block"].is_not_null(), table["in_network"]
    )
    table = table.with_columns(
        network_clients=pl.col("in_network") - pl.col("server_clients"),
        neighbour_clients=block_clients - pl.col("server_clients"),
        flow_rate=3600 * pl.col("flows") / observed,
        contact_rate=3600 * pl.col("contacts") / observed,
        burst=pl.col("flows") / pl.col("contacts"),
        coverage=(windows.SLOT_SECONDS * pl.col("slots") / observed).clip(0, 1),
        reach=(pl.col("span") / observed).clip(0, 1),
    )
    is_steady = (
        ~pl.col("to_local")
        & (pl.col("server_clients") <= _MAX_RARE_CLIENT_COUNT)
        & (pl.col("reach") >= _MIN_STEADY_REACH)
        & (pl.col("contact_rate") >= _MIN_STEADY_CONTACTS_PER_HOUR)
    ).cast(pl.Int64)
    port_key = ("client", "service", "pane")
    steady_count = is_steady.sum().over("client", "pane") - is_steady
    return table.with_columns(
        # Capped, because the exact count would identify the host.
        steady_others=steady_count.clip(0, _MAX_STEADY_SERVER_COUNT),
        port_servers=pl.len().over(port_key),
        # A count instead of a mean, so that row order cannot change the rounding.
        port_failures=(pl.col("failures") == 1).sum().over(port_key) / pl.len().over(port_key),
    )


def _compute_channel_features(base: pl.DataFrame, prevalence: NetworkPrevalence) -> pl.DataFrame:
    """Return the CHANNEL features and their measured bounds, row for row.

    They measure a host's persistence in contacting a server on any port, in ways that attacks
    change little: none reads a flag, an outcome, or the length of the log.
    """
    base = _mark_retries(_add_channel_key(base, pl.col("proto").hash()))
    # Flags decide whether a retry is a flow, and an ambiguous direction, so neither counts.
    base = base.with_columns(is_counted=~pl.col("is_retry") & ~pl.col("direction_ambiguous"))
    # A flow is isolated if its host contacts no other server concurrently, in the same bucket.
    host = pl.col("client") + pl.col("pane").cast(pl.UInt64)
    concurrency = _compute_concurrency(base, host, pl.col("lookup") | ~pl.col("is_counted"))
    base = base.with_columns(solitary=concurrency["company"] == 0)
    rows, runs, channels = _sort_into_runs(
        base, "is_counted", "near_retry", "no_handshake", "solitary"
    )
    table = _compute_timing_features(rows, runs, prevalence.pane)
    table = table.hstack(_compute_prevalence_features(channels, prevalence)).cast(pl.Float32)
    features = table[rows["run"].gather(_invert_permutation(rows["row"]))]
    features = features.hstack(_compute_port_features(base, prevalence).cast(pl.Float32))
    is_late = base["time"] % prevalence.pane >= prevalence.pane - MAX_DELAY_SECONDS
    return features.with_columns(
        delay_sensitive=(pl.col("delay_sensitive") > 0) | is_late,
        channel_ambiguous=(pl.col("channel_ambiguous") > 0) | base["direction_ambiguous"],
    )


def _mark_retries(base: pl.DataFrame) -> pl.DataFrame:
    """Add `is_retry`, and `near_retry`: a delay could merge the flow or make it a retry."""
    socket = pl.col("channel") + pl.col("tiebreak")
    reused = base.select("row", "time", "duration", "tcp", "src_port", socket=socket)
    reused = reused.filter(pl.col("socket").is_duplicated(), pl.col("src_port").is_not_null())
    gap = pl.when(~is_value_change("socket")).then(pl.col("time").diff())
    is_near = (
        gap <= pl.col("duration").shift() + _MAX_RETRY_SECONDS + MAX_DELAY_SECONDS
    ).fill_null(False)
    flags = sort_by_keys(reused, "socket", "time").select(
        "row",
        is_retry=pl.col("tcp") & (gap <= _MAX_RETRY_SECONDS).fill_null(False),
        near_retry=is_near | is_near.shift(-1, fill_value=False),
    )
    return base.with_columns(
        pl.col("row").is_in(flags.filter(name)["row"].implode()).alias(name)
        for name in ("is_retry", "near_retry")
    )


def _compute_timing_features(rows: pl.DataFrame, runs: Runs, bucket_seconds: int) -> pl.DataFrame:
    """Return presence, its bounds under delay, periodicity and sizes per channel and bucket."""
    rows = rows.with_columns(sort_key=pl.col("channel_offset") + pl.col("time").cast(pl.Int64))
    window_start = rows["channel_offset"] + (rows["pane"] - 1) * bucket_seconds
    starts, window_seconds = window_start.to_numpy()[runs.starts], 3 * bucket_seconds
    counted = rows.filter("is_counted")
    time, sent, received = (counted[name].to_numpy() for name in ("time", "sent", "received"))

    def find_ranges(subset: pl.DataFrame, lead: int, trim: int) -> list[windows.IndexArray]:
        """Find each window's rows, after moving its start back by `lead` and its end by `trim`."""
        sort_keys = subset["sort_key"].to_numpy()
        return [sort_keys.searchsorted(starts + shift) for shift in (-lead, window_seconds - trim)]

    def summarize_gaps(lead: int, trim: int) -> pl.DataFrame:
        lows, highs = find_ranges(counted, lead, trim)
        values = windows.compute_gap_statistics(lows, highs, time, received)
        return pl.DataFrame(values, schema=windows.GAP_STATISTICS, orient="row")

    observed = summarize_gaps(0, 0)
    # A delay preserves the order of sorted starts, and moves each by at most the maximum delay.
    # The window then contains at least the `certain` flows, and at most the `possible` ones.
    certain, possible = summarize_gaps(0, MAX_DELAY_SECONDS), summarize_gaps(MAX_DELAY_SECONDS, 0)
    seconds = pl.col("span", "longest_pause", "shortest_pause")
    lower = certain.with_columns(possible["shortest_pause"]).with_columns(
        (seconds - MAX_DELAY_SECONDS).clip(0)
    )
    shortest = pl.when(certain["connections"] > 1).then(certain["shortest_pause"])
    upper = possible.with_columns(shortest_pause=shortest.otherwise(window_seconds))
    upper = upper.with_columns(seconds + MAX_DELAY_SECONDS)
    lows, highs = find_ranges(counted, 0, 0)
    values = windows.compute_periodicity_statistics(lows, highs, time, sent, received)
    isolated_counts = np.append(0, counted["solitary"].to_numpy().cumsum())
    (first, last), (low, high) = (
        find_ranges(rows.filter(column), MAX_DELAY_SECONDS, 0)
        for column in ("near_retry", "no_handshake")
    )
    return pl.DataFrame(values, schema=windows.PERIODICITY_STATISTICS, orient="row").with_columns(
        *_add_presence_ratios(observed, observed),
        *_add_presence_ratios(lower, upper).select(pl.all().name.suffix("_min")),
        *_add_presence_ratios(upper, lower).select(pl.all().name.suffix("_max")),
        solitary=(isolated_counts[highs] - isolated_counts[lows]) / (highs - lows).clip(1),
        delay_sensitive=last - first,
        channel_ambiguous=high - low,
    )


def _add_presence_ratios(numerators: pl.DataFrame, denominators: pl.DataFrame) -> pl.DataFrame:
    """To bound a ratio, pass opposite bounds as `numerators` and `denominators`."""

    def compute_mean_gap(spans: pl.DataFrame, counts: pl.DataFrame) -> pl.Series:
        return spans["span"] / (counts["connections"] - 1).clip(1)

    return numerators.with_columns(
        mean_pause=compute_mean_gap(numerators, denominators),
        lull=pl.col("longest_pause") / compute_mean_gap(denominators, numerators).clip(1),
        silent=pl.col("silent") / denominators["connections"].clip(1),
    )


def _discount_outbreak(name: str, client_counts: pl.Series) -> list[pl.Series]:
    """Subtract one host and an outbreak, so that a few more clients never clear a server."""
    excess = client_counts - 1 - MAX_OUTBREAK_HOSTS
    return [excess.clip(0).alias(name), (excess + MAX_OUTBREAK_HOSTS).clip(0).alias(f"{name}_max")]


def _compute_prevalence_features(
    table: pl.DataFrame, prevalence: NetworkPrevalence
) -> pl.DataFrame:
    """Servers that only this host uses do not count towards their subnet's prevalence."""
    client_counts = prevalence.get_client_counts("server", table)
    pairs = expand_to_windows(table).unique(["client", "server", "pane"])
    exclusive = pairs.filter(prevalence.get_client_counts("server", pairs) == 1)
    columns = _discount_outbreak("many_clients", client_counts)
    for name, subnet in zip(("near_servers", "wide_servers"), SUBNET_COLUMNS, strict=True):
        key = ["client", subnet, "pane"]
        own = table.join(exclusive.group_by(key).len(), on=key, how="left", maintain_order="left")
        server_counts = prevalence.get_server_counts(subnet, table)
        shared = server_counts - own["len"].fill_null(0) - (client_counts > 1).cast(pl.Int64)
        upper = server_counts - client_counts.clip(0, 1)
        columns += [shared.alias(name), upper.alias(f"{name}_max")]
    return pl.DataFrame(columns)


def _compute_port_features(base: pl.DataFrame, prevalence: NetworkPrevalence) -> pl.DataFrame:
    key = (pl.col("client").hash() + pl.col("service")).hash() + pl.col("pane").cast(pl.UInt64)
    keyed = base.select("server", "is_counted", "received", key=key)
    servers = keyed.filter("is_counted").group_by("key", "server").agg(pl.max("received"))
    counts = servers.group_by("key").agg(
        targets=pl.len(), silent_targets=(pl.col("received") == 0).sum()
    )
    matches = keyed.select("key").join(counts, on="key", how="left", maintain_order="left")
    client_counts = _discount_outbreak("port_crowd", prevalence.get_client_counts("service", base))
    return matches.drop("key").fill_null(0).hstack(client_counts)
