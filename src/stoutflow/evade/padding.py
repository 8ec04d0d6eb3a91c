"""Padding: more seconds, bytes or packets in the same flows, and AppCon's grid of 135 amounts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from stoutflow.evade.threat import DEFAULT_BUDGET, STEP_NAMES, STEPS, pad
from stoutflow.features.flow.basic import DERIVED_SIZES, RAW_SIZES, add_derived_sizes
from stoutflow.flows.schema import BYTE_LAYER, MIN_FRAME_BYTES, get_frame_bytes

# Apruzzese et al. (2020), Table 4: the quantities that each group of attacks raises.
GROUPS = {
    "1a": ("duration",),
    "1b": ("sent",),
    "1c": ("received",),
    "1d": ("packets",),
    "2a": ("duration", "sent"),
    "2b": ("duration", "received"),
    "2c": ("duration", "packets"),
    "2d": ("sent", "packets"),
    "2e": ("sent", "received"),
    "2f": ("received", "packets"),
    "3a": ("duration", "sent", "received"),
    "3b": ("duration", "sent", "packets"),
    "3c": ("duration", "received", "packets"),
    "3d": ("sent", "received", "packets"),
    "4a": ("duration", "sent", "received", "packets"),
}
_LARGEST_FRAME = 1514


class Amounts(NamedTuple):
    """What is added to each of RAW: one number for all rows, or one for each."""

    duration: float | pl.Series = 0.0
    sent: float | pl.Series = 0.0
    received: float | pl.Series = 0.0
    packets: float | pl.Series = 0.0


def grid() -> Iterator[tuple[str, str, Amounts]]:
    """Each group at each step, under the paper's names: ("2a", "III", ...)."""
    for group, raised in GROUPS.items():
        for name, step in zip(STEP_NAMES, STEPS, strict=True):
            most = dict(zip(RAW_SIZES, step.amounts, strict=True))
            yield group, name, Amounts(**{quantity: most[quantity] for quantity in raised})


def padded(features: pl.DataFrame, amounts: Amounts) -> pl.DataFrame:
    """The features with RAW raised, and DERIVED, if they hold it, brought up to date."""
    grown = pad(features, amounts)
    return add_derived_sizes(grown) if any(name in features for name in DERIVED_SIZES) else grown


def impossible(features: pl.DataFrame, amounts: Amounts) -> pl.Series:
    """Which of these flows, once padded so, no network could carry.

    Only what the padding does counts: offloading and short frames break the limits in real logs.
    """
    seconds, sent, received, packets = map(pl.lit, amounts)
    size, count = pl.col("sent") + pl.col("received"), pl.col("packets")
    spare = (size - MIN_FRAME_BYTES * count).clip(0)
    largest = (size / count.clip(1)).clip(_LARGEST_FRAME)
    return features.select(
        impossible=((received > 0) & (pl.col("received") == 0))  # reply bytes with no reply
        | (MIN_FRAME_BYTES * packets > spare + sent + received)  # too few bytes for the packets
        | (
            (count > 0)
            & (sent + received > 0)
            & (size + sent + received > largest * (count + packets))
        )
        | ((seconds > 0) & (count + packets == 1))  # one packet takes no time
    ).to_series()


def pad_at_random(flows: pl.DataFrame, chosen: pl.Series, rng: np.random.Generator) -> pl.DataFrame:
    """Each quantity of each chosen flow is left, or raised by up to the default budget."""
    shape = len(RAW_SIZES), flows.height
    most = np.power(np.array(DEFAULT_BUDGET.amounts)[:, None], rng.random(shape) ** 0.5)
    added = most.round() * rng.integers(2, size=shape) * chosen.fill_null(False).to_numpy()
    amounts = Amounts(*map(pl.Series, added))
    replies = (flows["dst_bytes"].fill_null(0) > 0) * amounts.received
    return padded_flows(flows, amounts._replace(received=replies))


def padded_flows(flows: pl.DataFrame, amounts: Amounts) -> pl.DataFrame:
    """The flow table whose RAW is raised by exactly these amounts. The client sends the packets.

    Padding is counted in frame bytes, so flows that gain bytes or packets are restated in them.
    """
    seconds = pl.lit(amounts.duration)
    sent, received, packets = (pl.lit(amount).ceil().cast(pl.Int64) for amount in amounts[1:])
    grows = sent + received + packets > 0
    return flows.with_columns(
        duration=pl.when(seconds > 0)
        .then(pl.col("duration").fill_null(0) + seconds)
        .otherwise("duration"),
        src_bytes=pl.when(grows).then(get_frame_bytes("src") + sent).otherwise("src_bytes"),
        dst_bytes=pl.when(grows).then(get_frame_bytes("dst") + received).otherwise("dst_bytes"),
        byte_layer=pl.when(grows).then(pl.lit("frame", BYTE_LAYER)).otherwise("byte_layer"),
        packets=pl.when(packets > 0)
        .then(pl.col("packets").fill_null(0) + packets)
        .otherwise("packets"),
        src_packets=pl.col("src_packets") + packets,
    )
