"""Each flow's cheapest evasion, for an attacker who knows the defence."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.audit import space
from stoutflow.audit.verification import NODE_LIMIT, explore, numeric, outcomes, verify
from stoutflow.errors import InputError
from stoutflow.evade.threat import ADDED, Budget, pad
from stoutflow.features.flow.basic import DERIVED_SIZES, RAW_SIZES, add_derived_sizes
from stoutflow.learn.detector import TreePart
from stoutflow.learn.trees import Floats

Mask = NDArray[np.bool_]
Flags = Callable[[pl.DataFrame], Mask]  # True for each row that the detector flags
_Escapes = Callable[[NDArray[np.intp], Floats], Mask]  # for these rows, with these paddings

_HALVINGS = 7  # leave under 1% of a padding to spare
_BATCH = 20_000  # rows to a call, so that a detector's cost per call does not count


def examine(
    flags: Flags,
    features: pl.DataFrame,
    budget: Budget,
    parts: Sequence[TreePart] | None = None,
    *,
    replay: Flags | None = None,
    limit: int = NODE_LIMIT,
) -> pl.DataFrame:
    """The columns of `verify.outcomes`, row for row. Nothing is proven without `parts`.

    `flags` takes padded rows of `features`, in any number and order, and has passed every example.
    `replay` takes ADDED for all rows (zero where there is no example), pads the flows themselves
    and says which rows the whole pipeline still flags. An example that it flags is dropped.
    """
    room = space.room(numeric(features, RAW_SIZES), budget)
    flagged = _ask(flags, features)
    escapes = partial(_escapes, flags, features, False)
    if parts:
        verified = verify(parts, features, budget, limit=limit)
        if ((verified["verdict"] != "missed").to_numpy() & ~flagged).any():
            raise InputError("the detector does not flag all that its trees flag")
        proven_cost = verified["proven_cost"].fill_null(0).to_numpy()
        added = verified.select(ADDED).to_numpy(writable=True)
        added[~flagged] = np.nan
    else:
        proven_cost = np.full(features.height, np.nan)
        added = _guessed(escapes, flagged, room, budget)
    added = _trimmed(escapes, added, budget)
    if replay is None:
        return outcomes(flagged, proven_cost, added, budget)
    added = _replayed(replay, added)
    if space.MEDIANS.keys() & features.columns:
        # Padded flows carry their conversation's medians with them, so look again with that.
        escapes = partial(_escapes, flags, features, True)
        left = flagged & (proven_cost != 1) & np.isnan(added[:, 0])
        shifted = np.full_like(added, np.nan)
        if parts:
            shifted[left] = explore(parts, features.filter(left), budget, "shifted", limit)[1]
        else:
            shifted = _guessed(escapes, left, room, budget)
        shifted = _trimmed(escapes, shifted, budget)
        second = _replayed(replay, np.where(left[:, None], shifted, added))
        added[left] = second[left]
    return outcomes(flagged, proven_cost, added, budget)


def _ask(flags: Flags, rows: pl.DataFrame) -> Mask:
    answers = np.asarray(flags(rows), bool) if rows.height else np.zeros(0, bool)
    if answers.shape != (rows.height,):
        raise InputError(
            f"the detector gave verdicts of shape {answers.shape} for {len(rows)} rows"
        )
    return answers


def _escapes(
    flags: Flags, features: pl.DataFrame, shift: bool, rows: NDArray[np.intp], added: Floats
) -> Mask:
    amounts = _as_frame(added)
    padded = pad(features[rows], amounts)
    if shift:
        padded = padded.with_columns(
            pl.col(median) + (pl.col(median) > 0) * amounts[f"add_{quantity}"]
            for median, quantity in space.MEDIANS.items()
            if median in features
        )
    stale = DERIVED_SIZES.keys() & features.columns
    return ~_ask(flags, add_derived_sizes(padded).select(features.columns) if stale else padded)


def _as_frame(added: Floats) -> pl.DataFrame:
    return pl.DataFrame(dict(zip(ADDED, added.T, strict=True)))


def _guessed(escapes: _Escapes, wanted: Mask, room: Floats, budget: Budget) -> Floats:
    """The first of the standard guesses that works for each wanted row."""
    found, rows, guesses = np.full_like(room, np.nan), np.flatnonzero(wanted), space.guesses(budget)
    while len(rows) and len(guesses):
        batch, guesses = np.split(guesses, [max(1, _BATCH // len(rows))])
        tried = np.minimum(batch, room[rows, None])
        works = escapes(rows.repeat(len(batch)), tried.reshape(-1, len(RAW_SIZES))).reshape(
            len(rows), -1
        )
        done = works.any(axis=1)
        found[rows[done]] = tried[done, works[done].argmax(axis=1)]
        rows = rows[~done]
    return found


def _trimmed(escapes: _Escapes, added: Floats, budget: Budget) -> Floats:
    """The examples that do escape, with what they can spare taken off.

    First all quantities are capped together, which lowers the cost; then each is lowered alone.
    """
    rows = np.flatnonzero(~np.isnan(added[:, 0]))
    rows = rows[escapes(rows, added[rows])]
    best = added[rows]
    for chosen in (np.ones(len(RAW_SIZES), bool), *np.eye(len(RAW_SIZES), dtype=bool)):
        fails, works = np.zeros(len(rows)), space.shares(best, budget)[:, chosen].max(axis=1)
        for step in range(_HALVINGS + 1):
            share = (fails + works) / 2 if step else fails
            cap = space.rounded_down(share[:, None] * budget.amounts)
            tried = np.where(chosen, np.minimum(best, cap), best)
            changed, passed = (tried != best).any(axis=1), np.ones(len(rows), bool)
            passed[changed] = escapes(rows[changed], tried[changed])
            best[passed] = tried[passed]
            fails, works = np.where(passed, fails, share), np.where(passed, share, works)
    trimmed = np.full_like(added, np.nan)
    trimmed[rows] = best
    return trimmed


def _replayed(replay: Flags, added: Floats) -> Floats:
    if np.isnan(added).all():
        return added
    return np.where(_ask(replay, _as_frame(np.nan_to_num(added)))[:, None], np.nan, added)
