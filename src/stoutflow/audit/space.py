"""A detector's trees and the attacker's reach, as the arrays that the verifier works on.

Columns come in one order: the variables (RAW, then all that padding moves), DERIVED, then the rest.
"""

from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.evade.threat import STEPS, Budget
from stoutflow.features.flow.basic import DERIVED_SIZES, RAW_SIZES
from stoutflow.features.flow.registry import FEATURES, SIZES, compute_feature_bounds
from stoutflow.learn.detector import TreePart
from stoutflow.learn.trees import LEAF, Floats, Nodes

Integers = NDArray[np.int32]
# What the conversation's other flows do: anything within the budget, nothing, or as this flow does.
Siblings = Literal["free", "held", "shifted"]

# These are order statistics of a raw quantity: they never fall, rise by at most the budget, and
# rise by exactly the amount that every flow adds. Other features have only the registry's ranges.
MEDIANS = {
    f"{median}_{way}": way for median in ("usual", "typical") for way in ("sent", "received")
}
_MOVED = [name for name in FEATURES if "padding" in FEATURES[name].moves and name not in SIZES]
_EXACT_FLOAT32 = 2.0**24  # larger medians were rounded when they were stored
_FLOAT32_END = 2.0**128  # rounding treats infinity as if it stood here
SHARES = 2.0 ** np.arange(-7, 1)  # of the budget; the lowest is about AppCon's first step
_DIRECTIONS = 12  # random ones at each share, beside the 15 corners


class Forest(NamedTuple):
    """All parts' trees together, with thresholds that apply to unrounded columns."""

    nodes: Nodes
    firsts: Integers  # each part's first tree, and the end of the last
    bases: Floats
    thresholds: Floats


class Space(NamedTuple):
    """How the columns depend on the variables."""

    whole: NDArray[np.bool_]  # a variable that takes whole steps
    amount: Floats  # the budget for each variable; infinite if moving it costs nothing
    leader: Integers  # the variable that each is shifted with, or LEAF
    over: Integers  # each ratio's terms in order, filled up with LEAF
    under: Integers
    offset: Floats


class Reach(NamedTuple):
    """For each flow and variable: its range, and the value up to which it costs nothing."""

    low: Floats
    high: Floats
    free: Floats


def variables(parts: Sequence[TreePart]) -> list[str]:
    return [*RAW_SIZES, *(name for name in _MOVED if any(name in part.features for part in parts))]


def columns(parts: Sequence[TreePart]) -> list[str]:
    used = (name for part in parts for name in part.features)
    moved = variables(parts)
    ends = (end for name in moved for end in FEATURES[name].moves["padding"](name))
    limiting = (name for end in ends for name in end.meta.root_names())
    return list(dict.fromkeys([*moved, *DERIVED_SIZES, *used, *limiting]))


def forest_of(parts: Sequence[TreePart]) -> Forest:
    names, shift, pieces = columns(parts), 0, []
    for trees, features, _ in parts:
        if len(features) != trees.width:
            raise InputError(f"the trees take {trees.width} features, not {len(features)}")
        roots, feature, threshold, left, right, value = trees.nodes
        places = np.array([*map(names.index, features), LEAF], np.int32)
        cuts = _before_rounding(threshold) if trees.single else threshold
        pieces.append((roots + shift, places[feature], cuts, left + shift, right + shift, value))
        shift += len(feature)
    return Forest(
        Nodes(*map(np.concatenate, zip(*pieces, strict=True))),
        np.cumsum([0, *(len(part.trees.roots) for part in parts)], dtype=np.int32),
        np.array([part.trees.base for part in parts], np.float64),
        np.array([part.threshold for part in parts], np.float64),
    )


def _before_rounding(thresholds: Floats) -> Floats:
    """The largest float64 whose float32 is at most each threshold."""
    with np.errstate(over="ignore"):
        below = thresholds.astype(np.float32)
        below = np.where(below > thresholds, np.nextafter(below, np.float32(-np.inf)), below)
        ends = np.array([below, np.nextafter(below, np.float32(np.inf))], np.float64)
        middle = ends.clip(-_FLOAT32_END, _FLOAT32_END).mean(axis=0)
        rounds_down = middle.astype(np.float32) == below
    return np.asarray(np.where(rounds_down, middle, np.nextafter(middle, -np.inf)))


def space_of(names: Sequence[str], budget: Budget, siblings: Siblings) -> Space:
    quantities = [MEDIANS.get(name, name) for name in names]
    amounts = dict(zip(RAW_SIZES, budget.amounts, strict=True))
    shifted = MEDIANS if siblings == "shifted" else {}

    def places(terms: Sequence[str]) -> list[int]:
        return [*map(RAW_SIZES.index, terms), *[LEAF] * (len(RAW_SIZES) - len(terms))]

    return Space(
        whole=np.array([name in RAW_SIZES and name != "duration" for name in quantities]),
        amount=np.array([amounts.get(name) or np.inf for name in quantities]),
        leader=np.array(
            [RAW_SIZES.index(shifted[n]) if n in shifted else LEAF for n in names], np.int32
        ),
        over=np.array([places(ratio.over) for ratio in DERIVED_SIZES.values()], np.int32),
        under=np.array([places(ratio.under) for ratio in DERIVED_SIZES.values()], np.int32),
        offset=np.array([ratio.offset for ratio in DERIVED_SIZES.values()]),
    )


def room(features: pl.DataFrame, budget: Budget) -> Floats:
    """The most that each flow can add to each of RAW."""
    if not all(0 <= amount < np.inf for amount in budget) or budget.bytes % 1 or budget.packets % 1:
        raise InputError("a budget must be finite and not negative, in whole bytes and packets")
    most = np.tile(budget.amounts, (features.height, 1))
    most[:, RAW_SIZES.index("received")] *= features["received"].to_numpy() > 0
    return most


def reach_of(rows: pl.DataFrame, names: Sequence[str], budget: Budget, siblings: Siblings) -> Reach:
    low = rows.select(names).to_numpy(order="c", writable=True)
    if (rows.select(RAW_SIZES).drop("duration").to_numpy() % 1).any():
        raise InputError("bytes and packets must be whole numbers")
    high, free = low.copy(), low.copy()
    high[:, : len(RAW_SIZES)] += room(rows, budget)
    for place, name in enumerate(names):
        if name in RAW_SIZES or siblings != "free":
            continue
        if name in MEDIANS:
            usual, amount = low[:, place], budget.amounts[RAW_SIZES.index(MEDIANS[name])]
            # Where the middle flow has no reply, the flows below it have none either.
            top = usual + amount * ((usual > 0) | (MEDIANS[name] != "received"))
            rounding = np.where(top > _EXACT_FLOAT32, np.ceil(4 * top / _EXACT_FLOAT32), 0)
            high[:, place], free[:, place] = top + rounding, usual + rounding
        else:
            least, most = (
                end[name].to_numpy() for end in compute_feature_bounds(rows, [name], "padding")
            )
            low[:, place] = np.minimum(low[:, place], least)
            top = np.maximum(high[:, place], most.clip(None, _FLOAT32_END))
            high[:, place] = free[:, place] = top
    return Reach(low, high, free)


def shares(added: Floats, budget: Budget) -> Floats:
    """Paddings as shares of the budget. The largest share in a row is its cost."""
    return np.asarray(added / [amount or np.inf for amount in budget.amounts])


def rounded_down(added: Floats) -> Floats:
    """To whole bytes and packets."""
    return np.where([name == "duration" for name in RAW_SIZES], added, np.floor(added))


def guesses(budget: Budget) -> Floats:
    """Paddings worth trying on any flow, cheapest first. They include AppCon's 135 attacks."""
    corners = np.array(list(product([0.0, 1.0], repeat=len(RAW_SIZES))))[1:]
    # Squared, so that some quantities are far ahead of others: that is what moves a ratio.
    random = np.random.default_rng(0).random((len(SHARES), _DIRECTIONS, len(RAW_SIZES))) ** 2
    random /= random.max(axis=2, keepdims=True)
    scaled = [
        np.vstack([corners, directions]) * share * budget.amounts
        for share, directions in zip(SHARES, random, strict=True)
    ]
    added = np.vstack([*scaled, *(corners * step.amounts for step in STEPS)])
    added = np.unique(rounded_down(np.minimum(added, budget.amounts)), axis=0)
    used = shares(added, budget)
    return added[np.lexsort((used.sum(axis=1), used.max(axis=1)))]
