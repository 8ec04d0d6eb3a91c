"""Every flow feature's description, and its bounds under each attack.

All proofs depend on these bounds. Stored models name their features, so a changed definition needs
a new name.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

ATTACKS = ("padding", "decoys", "port", "delay", "outbreak")
MAX_DELAY_SECONDS = 120  # seconds by which each flow may start late
MAX_OUTBREAK_HOSTS = 10  # additional local hosts that may use the host's servers

type Bounds = tuple[pl.Expr, pl.Expr]
type BoundsFunction = Callable[[str], Bounds]
UNKNOWN = -1.0  # undefined for lack of data; the minimum of every feature


class Feature(NamedTuple):
    description: str
    moves: Mapping[str, BoundsFunction]  # by attack; other attacks cannot change the feature
    is_boolean: bool = False


def _make_fixed_bounds(lower: float, upper: float) -> BoundsFunction:
    return lambda _: (pl.lit(lower), pl.lit(upper))


def _make_column_bounds(lower_suffix: str, upper_suffix: str) -> BoundsFunction:
    """For bounds that depend on the channel, and so are computed with the feature."""
    return lambda name: (pl.col(name + lower_suffix), pl.col(name + upper_suffix))


def _allow_increase(max_increase: float) -> BoundsFunction:
    return lambda name: (pl.col(name), pl.col(name) + max_increase)


def _bound_by_unlisted(name: str) -> Bounds:
    """An added lookup or request can add any name, but cannot remove an unlisted one."""
    return pl.col("unlisted"), pl.lit(1.0)


def _bound_unless_failed(name: str) -> Bounds:
    """A bare ACK stops a failed flow's retries from being joined, so they become flows."""
    failing = pl.col("failures") > 0
    return (
        pl.when(failing).then(UNKNOWN).otherwise(name),
        pl.when(failing).then(math.inf).otherwise(name),
    )


def _make_feature(description: str, *unbounded: str, **bounds: BoundsFunction) -> Feature:
    """`unbounded` names the attacks that can give the feature any value."""
    return Feature(description, dict.fromkeys(unbounded, _UNBOUNDED) | bounds)


_UNBOUNDED, _FRACTION = _make_fixed_bounds(UNKNOWN, math.inf), _make_fixed_bounds(0.0, 1.0)
_MEASURED, _MEASURED_MAX = _make_column_bounds("_min", "_max"), _make_column_bounds("", "_max")
_UNCHANGED, _INCREASE = _make_column_bounds("", ""), _allow_increase(math.inf)

SIZES = {
    "duration": _make_feature("duration", padding=_INCREASE),
    "sent": _make_feature("bytes sent", padding=_INCREASE),
    "received": _make_feature("bytes received", padding=_INCREASE),
    "packets": _make_feature("packets", padding=_INCREASE),
    "bytes": _make_feature("bytes", padding=_INCREASE),
    "bytes_per_second": _make_feature("bytes per second", "padding"),
    "bytes_per_packet": _make_feature("bytes per packet", "padding"),
    "packets_per_second": _make_feature("packets per second", "padding"),
    "sent_per_received": _make_feature("sent per received", "padding"),
}
INTRINSIC = {
    "tcp": Feature("tcp", {}, is_boolean=True),
    "udp": Feature("udp", {}, is_boolean=True),
    "port": _make_feature("server port", "port"),
    "failed": Feature("failed", {"padding": _FRACTION}, is_boolean=True),
    "from_local": Feature("local client", {}, is_boolean=True),
    "to_local": Feature("local server", {}, is_boolean=True),
    "to_group": Feature("multicast", {}, is_boolean=True),
}
IMMUTABLE = ("tcp", "udp", "from_local", "to_local", "to_group")  # immutable under every attack
_NAME_BOUNDS = dict.fromkeys(("padding", "decoys"), _bound_by_unlisted)
SITE = {
    "unvouched": Feature("not looked up as a popular site", _NAME_BOUNDS, is_boolean=True),
    "unlisted": Feature("goes by an address or an obscure name", _NAME_BOUNDS, is_boolean=True),
}

# A conversation is a host's flows to one server and port, so a new port regroups it. Rates are
# relative to the time that the log covers, which any added or delayed flow can lengthen.
_REGROUPING = ("port", "delay")
_RESCALING = (*_REGROUPING, "decoys", "outbreak")
CONVERSATION = {
    "server_clients": _make_feature(
        "clients of this server", outbreak=_allow_increase(MAX_OUTBREAK_HOSTS), delay=_UNBOUNDED
    ),
    "network_clients": _make_feature("clients of the server's neighbours", "delay", "outbreak"),
    "port_clients": _make_feature(
        "clients of this port", *_REGROUPING, outbreak=_allow_increase(MAX_OUTBREAK_HOSTS)
    ),
    "port_servers": _make_feature(
        "servers that the host tries on this port", *_REGROUPING, decoys=_INCREASE
    ),
    "port_failures": _make_feature(
        "share of those that fail", *_REGROUPING, "decoys", padding=_FRACTION
    ),
    "company": _make_feature("the host's flows to others within 2 s", *_REGROUPING, "decoys"),
    "nearest_other": _make_feature(
        "seconds to the host's nearest other flow", *_REGROUPING, "decoys"
    ),
    **{
        name: _make_feature(description, *attacks, padding=_bound_unless_failed)
        for name, description, attacks in (
            ("gap_before", "seconds since the last flow to this server", _REGROUPING),
            ("gap_after", "seconds until the next flow to this server", _REGROUPING),
            ("flow_rate", "flows an hour", _RESCALING),
            ("contact_rate", "contacts an hour", _RESCALING),
            ("burst", "flows a contact", _REGROUPING),
            ("coverage", "share of the window covered", _RESCALING),
            ("reach", "share of the window from first to last", _RESCALING),
            ("gap", "usual seconds between contacts", _REGROUPING),
            ("gap_spread", "spread of the gaps", _REGROUPING),
            ("short_gap", "seconds in the shorter gaps", _REGROUPING),
        )
    },
    "failures": _make_feature(
        "share of the conversation that fails", *_REGROUPING, padding=_FRACTION
    ),
    "alone": _make_feature(
        "share of contacts made while the host is otherwise quiet",
        *_REGROUPING,
        "decoys",
        padding=_bound_unless_failed,
    ),
    "steady_others": _make_feature(
        "other rare servers that the host keeps contacting", *_RESCALING
    ),
    "same_size": _make_feature(
        "share of requests of the usual size", *_REGROUPING, padding=_FRACTION
    ),
    "usual_sent": _make_feature("usual bytes sent", *_REGROUPING, padding=_INCREASE),
    "usual_received": _make_feature("usual bytes received", *_REGROUPING, padding=_INCREASE),
}
# Retained for the stored models that name them; new models do not use them.
SUPERSEDED = {"neighbour_clients": CONVERSATION["network_clients"]}

# A channel is a host's flows of one protocol to one server, on any port.
PRESENCE = {
    "many_clients": _make_feature(
        f"clients of this server beyond {MAX_OUTBREAK_HOSTS + 1}", outbreak=_MEASURED_MAX
    ),
    "near_servers": _make_feature(
        "servers next to it that other hosts use", outbreak=_MEASURED_MAX
    ),
    "wide_servers": _make_feature(
        "servers in its wider network that other hosts use", outbreak=_MEASURED_MAX
    ),
    "connections": _make_feature("connections to this server", delay=_MEASURED),
    "span": _make_feature("seconds from the first connection to the last", delay=_MEASURED),
    "mean_pause": _make_feature("mean seconds between connections", delay=_MEASURED),
    "shortest_pause": _make_feature("seconds in the shortest pause", delay=_MEASURED),
    "longest_pause": _make_feature("seconds in the longest pause", delay=_MEASURED),
    "lull": _make_feature("longest pause over the mean", delay=_MEASURED),
    # Padding cannot add a reply, but can separate a retry from the attempt that was answered.
    "silent": _make_feature(
        "share of connections with no reply",
        delay=_MEASURED,
        padding=_allow_increase(1),
    ),
}
PERIODICITY = {
    "period": _make_feature("usual seconds between check-ins", "delay"),
    "jitter": _make_feature("jitter, as a share of the period", "delay"),
    "off_beat": _make_feature("distance of check-ins from a fixed beat", "delay"),
    "bunching": _make_feature("bunching of check-ins in time", "delay"),
    "batch": _make_feature("connections a check-in", "delay"),
}
SERVICE = {
    "port_crowd": _make_feature(
        f"clients of this port beyond {MAX_OUTBREAK_HOSTS + 1}", "port", outbreak=_MEASURED_MAX
    ),
    "targets": _make_feature(
        "servers that the host contacts on this port", *_REGROUPING, decoys=_INCREASE
    ),
    "silent_targets": _make_feature(
        "servers on this port that never reply",
        *_REGROUPING,
        decoys=_INCREASE,
        padding=_INCREASE,
    ),
}
CHANNEL_SIZES = {
    "typical_sent": _make_feature("typical bytes sent to this server", "delay", padding=_INCREASE),
    "typical_received": _make_feature("typical bytes received from it", "delay", padding=_INCREASE),
    "sent_repeats": _make_feature(
        "share of requests that repeat a size", "delay", padding=_FRACTION
    ),
    "received_repeats": _make_feature(
        "share of replies that repeat a size", "delay", padding=_FRACTION
    ),
}
# A new port can turn the host's other flows into lookups, which do not count as concurrent.
ISOLATION = {
    "solitary": _make_feature(
        "share of connections made while the host is otherwise quiet",
        decoys=_FRACTION,
        port=_FRACTION,
        delay=_FRACTION,
    )
}
CHANNEL = PRESENCE | PERIODICITY | SERVICE | CHANNEL_SIZES | ISOLATION
FEATURES = SIZES | INTRINSIC | CONVERSATION | SUPERSEDED | CHANNEL | SITE

# By attack, the column that marks flows with no proof: it could reverse their direction, merge
# them, or move them to another window.
UNPROVABLE_COLUMNS = {
    "padding": "direction_ambiguous",
    "port": "channel_ambiguous",
    "delay": "delay_sensitive",
}


def compute_feature_bounds(
    rows: pl.DataFrame, names: Sequence[str], attack: str
) -> tuple[pl.DataFrame, ...]:
    """Return the lower and upper bounds of the features `names` of `rows` under `attack`."""
    bounds = [FEATURES[name].moves.get(attack, _UNCHANGED)(name) for name in names]
    return tuple(
        rows.with_columns(
            bound.cast(pl.Float64).alias(name) for name, bound in zip(names, side, strict=True)
        ).select(names)
        for side in zip(*bounds, strict=True)
    )


def format_feature(name: pl.Expr, value: pl.Expr) -> pl.Expr:
    """Format a feature and its value for display."""
    number = pl.when(value >= 100).then(value.round()).otherwise(value.round_sig_figs(2))
    text = (
        pl.when(name.is_in([key for key, feature in FEATURES.items() if feature.is_boolean]))
        .then(pl.when(value > 0).then(pl.lit("yes")).otherwise(pl.lit("no")))
        .when(value < 0)
        .then(pl.lit("too few to tell"))
        .otherwise(number.cast(pl.String).str.strip_suffix(".0"))
    )
    descriptions = {key: feature.description for key, feature in FEATURES.items()}
    return name.replace(descriptions) + ": " + text
