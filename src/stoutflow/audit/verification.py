"""Prove that no padding within a budget hides a flow from trees, or find one that does."""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
import polars as pl

from stoutflow.audit import space
from stoutflow.audit.space import Forest, Integers, Reach, Space
from stoutflow.errors import InputError
from stoutflow.evade.threat import ADDED, Budget
from stoutflow.features.flow.basic import DERIVED_SIZES, RAW_SIZES, add_derived_sizes
from stoutflow.jit import njit
from stoutflow.learn.detector import TreePart
from stoutflow.learn.trees import LEAF, Floats

# Every bound repeats the detector's own floating-point operations, in their order, on the ends of
# its inputs. Rounded sums and quotients keep the order of their inputs, so no margin is needed and
# a score that ties with the threshold is judged as the detector judges it.


class Pruned(NamedTuple):
    """The splits that one flow can take both ways. A left child follows its parent directly."""

    roots: Integers  # and the end of the last tree
    column: Integers
    number: Floats  # a split's threshold or a leaf's value
    right: Integers
    stack: Integers  # scratch
    spread: Floats  # from `score_range`: each tree's highest value less its lowest,
    fork: Integers  # and its first split that goes both ways, or LEAF


def empty_pruned(forest: Forest) -> Pruned:
    trees, nodes = len(forest.nodes.roots), len(forest.nodes.feature)
    roots, column, right, stack, fork = (
        np.zeros(size, np.int32) for size in (trees + 1, nodes, nodes, nodes, trees)
    )
    return Pruned(roots, column, np.zeros(nodes), right, stack, np.zeros(trees), fork)


# No bounds checks here: every index comes from validated trees or from `space`.
@njit(cache=True, nogil=True)
def fill_dependent(space: Space, start: Floats, low: Floats, high: Floats) -> None:
    """Bound the shifted variables and the ratios, given the other variables' bounds."""
    count = len(space.leader)
    for variable, leader in enumerate(space.leader):
        if leader != LEAF and start[variable] > 0:  # a median of no reply stays there
            low[variable] = start[variable] + (low[leader] - start[leader])
            high[variable] = start[variable] + (high[leader] - start[leader])
    for ratio, offset in enumerate(space.offset):
        over_low = over_high = under_low = under_high = 0.0
        for term in range(space.over.shape[1]):
            over, under = space.over[ratio, term], space.under[ratio, term]
            if over != LEAF:
                over_low, over_high = over_low + low[over], over_high + high[over]
            if under != LEAF:
                under_low, under_high = under_low + low[under], under_high + high[under]
        low[count + ratio] = over_low / (under_high + offset)
        high[count + ratio] = over_high / (under_low + offset)


@njit(cache=True, nogil=True)
def prune(forest: Forest, part: int, low: Floats, high: Floats, into: Pruned) -> None:
    """Keep what the box can reach of a part's trees. Parts are pruned in order."""
    roots, feature, threshold, left, right, value = forest.nodes
    kept, column, number, other, stack, _, _ = into
    size = kept[forest.firsts[part]]
    for tree in range(forest.firsts[part], forest.firsts[part + 1]):
        at, waiting = roots[tree], 0
        while True:
            split = feature[at]
            if split == LEAF:
                column[size], number[size] = LEAF, value[at]
                size += 1
                if not waiting:
                    break
                waiting -= 1
                at = other[stack[waiting]]
                other[stack[waiting]] = size
            elif high[split] <= threshold[at]:
                at = left[at]
            elif low[split] > threshold[at]:
                at = right[at]
            else:
                column[size], number[size], other[size] = split, threshold[at], right[at]
                stack[waiting] = size
                size, waiting, at = size + 1, waiting + 1, left[at]
        kept[tree + 1] = size


@njit(cache=True, nogil=True)
def score_range(
    forest: Forest, part: int, low: Floats, high: Floats, pruned: Pruned
) -> tuple[float, float]:
    """No flow in the box scores outside this range. For monotone trees it is exact."""
    roots, column, number, right, stack, spread, fork = pruned
    least = most = forest.bases[part]
    for tree in range(forest.firsts[part], forest.firsts[part + 1]):
        at, waiting, first, lowest, highest = roots[tree], 0, LEAF, np.inf, -np.inf
        while True:
            split = column[at]
            if split == LEAF:
                lowest, highest = min(lowest, number[at]), max(highest, number[at])
                if not waiting:
                    break
                waiting -= 1
                at = stack[waiting]
            elif low[split] > number[at]:
                at = right[at]
            else:
                if high[split] > number[at]:
                    first = at if first == LEAF else first
                    stack[waiting] = right[at]
                    waiting += 1
                at += 1
        least, most = least + lowest, most + highest
        spread[tree], fork[tree] = highest - lowest, first
    return least, most


@njit(cache=True, nogil=True)
def escapes(forest: Forest, point: Floats, pruned: Pruned) -> bool:
    """Whether no part flags this one flow, which lies in the box that was pruned for."""
    roots, column, number, right, _, _, _ = pruned
    for part, threshold in enumerate(forest.thresholds):
        score = forest.bases[part]
        for tree in range(forest.firsts[part], forest.firsts[part + 1]):
            at = roots[tree]
            while column[at] != LEAF:
                at = at + 1 if point[column[at]] <= number[at] else right[at]
            score += number[at]
        if score > threshold:
            return False
    return True


# Taking boxes in that order answers two questions at once: every padding cheaper than the first
# open box is proven to be flagged, and an example near that cost is the cheapest there is.


_RAW = len(RAW_SIZES)
_PROVEN, _OPEN = -1, -2
_CLOSE_ENOUGH = 0.98  # an example within 2% of the proven cost ends the search
_TICKS = 1e6  # examples add whole microseconds, which flow records can hold
_RATIO_WEIGHT = 0.5  # one cut settles a split on a variable, but seldom a split on a ratio


@njit(cache=True, nogil=True)
def solve(
    forest: Forest,
    space: Space,
    rows: Floats,
    reach: Reach,
    guesses: Floats,
    limit: int,
    pruned: Pruned,
) -> tuple[Floats, Floats]:
    """For each row, the least cost not proven (infinite if none), and an example's RAW or NaN."""
    unproven, examples = np.full(len(rows), np.inf), np.full((len(rows), _RAW), np.nan)
    count = len(space.whole)
    boxes = np.empty((2 * limit + 1, 2, count))
    for index, row in enumerate(rows):
        low, high = row.copy(), row.copy()
        low[:count], high[:count] = reach.low[index], reach.high[index]
        boxes[0, 0], boxes[0, 1] = low[:count], high[:count]
        fill_dependent(space, row, low, high)
        for part, threshold in enumerate(forest.thresholds):
            prune(forest, part, low, high, pruned)
            # A monotone part that flags the flow always ends here, as its bound is exact.
            if score_range(forest, part, low, high, pruned)[0] > threshold:
                break
        else:
            unproven[index] = _search(
                forest, space, row, reach.free[index], guesses, boxes, pruned, examples[index]
            )
    return unproven, examples


@njit(cache=True, nogil=True)
def _search(
    forest: Forest,
    space: Space,
    row: Floats,
    free: Floats,
    guesses: Floats,
    boxes: Floats,
    pruned: Pruned,
    example: Floats,
) -> float:
    count = len(free)
    low, high, point, added = row.copy(), row.copy(), row.copy(), np.empty(_RAW)
    weights = np.empty((2, count + len(space.offset)))
    queue, made = [(0.0, 0.0, 0)], 1
    best = unproven = np.inf
    for _ in range(len(boxes) // 2):
        if not queue or queue[0][0] >= _CLOSE_ENOUGH * best:
            break
        cost, _, box = heappop(queue)
        for variable in range(count):
            low[variable], high[variable] = boxes[box, 0, variable], boxes[box, 1, variable]
        fill_dependent(space, row, low, high)
        part = _nearest_to_proof(forest, low, high, pruned)
        if part == _PROVEN:
            continue
        # The box's cheapest corner, as a padding that can be written down and added again.
        for variable in range(count):
            point[variable] = low[variable]
        for variable in range(_RAW):
            more = low[variable] - row[variable]
            ticks = np.ceil(more * _TICKS)
            ticks += row[variable] + ticks / _TICKS < low[variable]
            added[variable] = np.rint(more) if space.whole[variable] else ticks / _TICKS
        if _evades(forest, space, row, added, boxes, point, pruned):
            unproven = min(unproven, cost)
            price = _cost(space, point, free)[0]
            if price < best:
                best, example[:] = price, added
            continue
        if part == _OPEN:  # it escapes, but lies between two microseconds
            unproven = min(unproven, cost)
            continue
        column, threshold = _weightiest_split(forest, part, count, pruned, weights)
        variable, cut = _cut(space, row, low, high, column, threshold, point)
        for side in range(2):
            boxes[made] = boxes[box]
            after = cut + 1 if space.whole[variable] else np.nextafter(cut, np.inf)
            boxes[made, 1 - side, variable] = after if side else cut
            cost, total = _cost(space, boxes[made, 0], free)
            heappush(queue, (cost, total, made))
            made += 1
    if not queue:
        return unproven
    if queue[0][0] < _CLOSE_ENOUGH * best:  # out of boxes: settle for any cheaper example
        point[:] = row
        for guess in guesses:
            added[:] = guess
            if _evades(forest, space, row, added, boxes, point, pruned):
                if _cost(space, point, free)[0] < best:
                    example[:] = added
                break
    return float(min(unproven, queue[0][0]))


@njit(cache=True, nogil=True)
def _nearest_to_proof(forest: Forest, low: Floats, high: Floats, pruned: Pruned) -> int:
    """The part to refine; _PROVEN if one flags the whole box, _OPEN if none flags any of it."""
    nearest, most_above = _OPEN, -1.0
    for part, threshold in enumerate(forest.thresholds):
        least, most = score_range(forest, part, low, high, pruned)
        if least > threshold:
            return _PROVEN
        if most > threshold:
            above = (most - threshold) / (most - least)
            if above > most_above:
                nearest, most_above = part, above
    return nearest


@njit(cache=True, nogil=True)
def _evades(
    forest: Forest,
    space: Space,
    row: Floats,
    added: Floats,
    boxes: Floats,
    point: Floats,
    pruned: Pruned,
) -> bool:
    """Trim `added` to the first box, which is the flow's whole reach, and try it at `point`."""
    for variable in range(_RAW):
        top = boxes[0, 1, variable]
        added[variable] = min(added[variable], space.amount[variable]) * (top > row[variable])
        point[variable] = row[variable] + added[variable]
    fill_dependent(space, row, point, point)
    return bool(escapes(forest, point, pruned))


@njit(cache=True, nogil=True)
def _cost(space: Space, corner: Floats, free: Floats) -> tuple[float, float]:
    """The largest share of the budget that reaching the corner takes, and the sum of the shares."""
    largest = total = 0.0
    for variable, amount in enumerate(space.amount):
        share = max(corner[variable] - free[variable], 0.0) / amount
        largest, total = max(largest, share), total + share
    return largest, total


@njit(cache=True, nogil=True)
def _weightiest_split(
    forest: Forest, part: int, count: int, pruned: Pruned, weights: Floats
) -> tuple[int, float]:
    """The column on which most of the score's range hangs, and a central threshold on it."""
    _, column, number, _, _, spread, fork = pruned
    trees = range(forest.firsts[part], forest.firsts[part + 1])
    weights[:] = 0.0
    for tree in trees:
        at = fork[tree]
        if at != LEAF:
            weight = spread[tree] * (1.0 if column[at] < count else _RATIO_WEIGHT)
            weights[0, column[at]] += weight
            weights[1, column[at]] += weight * number[at]
    chosen = int(np.argmax(weights[0]))
    mean, nearest = weights[1, chosen] / weights[0, chosen], np.nan
    for tree in trees:
        at = fork[tree]
        if (
            at != LEAF
            and column[at] == chosen
            and not abs(number[at] - mean) >= abs(nearest - mean)
        ):
            nearest = number[at]
    return chosen, nearest


@njit(cache=True, nogil=True)
def _cut(
    space: Space,
    row: Floats,
    low: Floats,
    high: Floats,
    column: int,
    threshold: float,
    point: Floats,
) -> tuple[int, float]:
    """A variable and the last value of its lower half, chosen to help settle a split."""
    count = len(space.whole)
    if column >= count:
        variable, cut = _cut_for_ratio(space, row, low, high, column, threshold, point)
    elif space.leader[column] != LEAF:
        variable = space.leader[column]
        cut = threshold - row[column] + row[variable]
    else:
        variable, cut = column, threshold
    # Whatever the cut, the halves are not empty and together hold the whole box.
    if space.whole[variable]:
        steps = min(np.floor(cut - low[variable]), np.rint(high[variable] - low[variable]) - 1)
        return variable, low[variable] + max(steps, 0.0)
    return variable, max(low[variable], min(cut, np.nextafter(high[variable], -np.inf)))


@njit(cache=True, nogil=True)
def _cut_for_ratio(
    space: Space,
    row: Floats,
    low: Floats,
    high: Floats,
    column: int,
    threshold: float,
    point: Floats,
) -> tuple[int, float]:
    """Halve the term that moves the ratio most, or cut at the threshold if no other moves it."""
    ratio, variable, widest, moving = column - len(space.whole), 0, -1.0, 0
    for terms, offset in ((space.over[ratio], 1.0), (space.under[ratio], space.offset[ratio])):
        total = offset
        for term in terms:
            total += low[term] if term != LEAF else 0.0
        for term in terms:
            if term != LEAF and high[term] > low[term]:
                moving += 1
                width = (high[term] - low[term]) / total
                if width > widest:
                    variable, widest = term, width
    below, above = low[variable], high[variable]
    if moving > 1:
        return variable, below + (above - below) / (1 + np.sqrt(1 + widest))  # the geometric mean
    point[:_RAW] = low[:_RAW]
    fill_dependent(space, row, point, point)
    side = point[column] <= threshold
    while below < (below + above) / 2 < above:
        middle = point[variable] = (below + above) / 2
        fill_dependent(space, row, point, point)
        if (point[column] <= threshold) == side:
            below = middle
        else:
            above = middle
    return variable, below


VERDICTS = ("missed", "proven", "evaded", "undecided")
# Boxes examined for one flow before giving up. A count, not a time, so that results repeat.
NODE_LIMIT = 200


def verify(
    parts: Sequence[TreePart], features: pl.DataFrame, budget: Budget, *, limit: int = NODE_LIMIT
) -> pl.DataFrame:
    """The columns of `outcomes`, row for row, for a detector that flags what any part flags.

    A proof lets the conversation's other flows be padded too; an example leaves them as they are.
    """
    rows = numeric(features, space.columns(parts))
    flagged = np.zeros(rows.height, bool)
    for trees, names, threshold in parts:
        flagged |= trees.score(rows.select(names).to_numpy()) > threshold
    unproven, added = np.zeros(rows.height), np.full((rows.height, len(RAW_SIZES)), np.nan)
    unproven[flagged], added[flagged] = explore(parts, rows.filter(flagged), budget, "free", limit)
    if len(space.variables(parts)) > len(RAW_SIZES):
        left = flagged & (unproven < np.inf)
        added[left] = explore(parts, rows.filter(left), budget, "held", limit)[1]
    # A box that is not proven lies within the budget, however its cost was rounded.
    proven_cost = np.where(unproven == np.inf, 1.0, np.nextafter(unproven.clip(0, 1), 0))
    return outcomes(flagged, proven_cost, added, budget)


def explore(
    parts: Sequence[TreePart],
    features: pl.DataFrame,
    budget: Budget,
    siblings: space.Siblings,
    limit: int = NODE_LIMIT,
) -> tuple[Floats, Floats]:
    """`branch.solve` for each row, with identical rows solved once."""
    if limit < 1:
        raise InputError("the verifier needs a limit of at least one box")
    names = space.variables(parts)
    rows = numeric(features, space.columns(parts))
    distinct, first, copies = np.unique(
        rows.to_numpy(order="c"), axis=0, return_index=True, return_inverse=True
    )
    forest = space.forest_of(parts)
    unproven, added = solve(
        forest,
        space.space_of(names, budget, siblings),
        np.ascontiguousarray(distinct),
        space.reach_of(rows[first], names, budget, siblings),
        space.guesses(budget),
        limit,
        empty_pruned(forest),
    )
    return unproven[copies.ravel()], added[copies.ravel()]


def numeric(features: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """The named columns, which include RAW, in float64 and with DERIVED up to date."""
    given = [name for name in names if name not in DERIVED_SIZES]
    if missing := [name for name in given if name not in features]:
        raise InputError(f"the features lack {', '.join(missing)}")
    rows = features.select(pl.col(given).cast(pl.Float64))
    if unset := [name for name in given if not rows[name].is_finite().fill_null(False).all()]:
        raise InputError(f"{', '.join(unset)} must be finite in every row")
    if negative := [name for name in RAW_SIZES if (rows[name] < 0).any()]:
        raise InputError(f"{', '.join(negative)} must not be negative")
    return add_derived_sizes(rows).select(names)


def outcomes(
    flagged: np.ndarray, proven_cost: Floats, added: Floats, budget: Budget
) -> pl.DataFrame:
    """One row a flow, from arrays in which NaN stands for none.

    `verdict`: one of VERDICTS.
    `cost`, ADDED: the example, and the largest share of the budget that it takes in any quantity.
        Zero for a missed flow, null without an example.
    `proven_cost`: every padding that costs at most this is flagged. It is 1 exactly for a proven
        flow, and null for a missed flow or a detector that is not made of trees.
    """
    added = np.where(flagged[:, None], added, 0.0)
    cost = space.shares(added, budget).max(axis=1)
    verdict = np.select([~flagged, ~np.isnan(cost), proven_cost == 1], [0, 2, 1], 3)
    proven_cost = np.where(proven_cost >= cost, np.nextafter(cost, 0), proven_cost)
    return pl.DataFrame(
        {
            "verdict": pl.Series(VERDICTS).gather(verdict),
            "cost": cost,
            **dict(zip(ADDED, added.T, strict=True)),
            "proven_cost": np.where(flagged, proven_cost, np.nan),
        }
    ).fill_nan(None)
