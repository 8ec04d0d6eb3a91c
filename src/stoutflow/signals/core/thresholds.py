"""A signal's named constants, each of which the configuration file can override."""

from dataclasses import dataclass, field
from typing import Self, cast

import polars as pl

from stoutflow.features.channel.expressions import scale_linear, scale_log


@dataclass
class _Threshold:
    """A descriptor. Each instance of a signal stores its effective value under `key`."""

    value: float
    why: str
    key: str = field(default="", kw_only=True)  # in the configuration; the attribute's by default

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = self.key or name


@dataclass
class Limit(_Threshold):
    """A positive bound or constant. On a signal's instance it reads as the number."""

    def __get__(self, signal: object, owner: type) -> float:
        return self.value if signal is None else cast(float, vars(signal)[self.key])


@dataclass
class Weight(_Threshold):
    """Log-odds that a measure adds to a score. A negative `value` is evidence of benign traffic.

    With a `span`, a measure adds nothing at its first bound and all of `value` at its second.
    Between them the scale is linear for shares, and logarithmic for amounts.
    """

    span: tuple[float, float] | None = None

    def __get__(self, signal: object, owner: type) -> Self:
        return self if signal is None else cast(Self, vars(signal)[self.key])

    def __call__(self, measure: pl.Expr | str | bool = True) -> pl.Expr:
        return self.value * self.scale(measure)

    def scale(self, measure: pl.Expr | str | bool) -> pl.Expr:
        """Return the share of `value` that `measure` adds. A string names a column."""
        if not isinstance(measure, pl.Expr):
            measure = pl.col(measure) if isinstance(measure, str) else pl.lit(measure)
        if self.span is None:
            return measure
        return (scale_linear if max(self.span) <= 1 else scale_log)(measure, *self.span)


def apply_sigmoid(log_odds: pl.Expr) -> pl.Expr:
    """Convert log-odds to a score: medium severity starts at 0, and high at 1.4."""
    return 1 / (1 + (-log_odds).exp())
