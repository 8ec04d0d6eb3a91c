"""The padding attacker: what may be added to a flow, and how much."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from stoutflow.errors import InputError
from stoutflow.features.flow.basic import RAW_SIZES

# The columns that hold a padding, in the order of RAW.
ADDED = tuple(f"add_{name}" for name in RAW_SIZES)


class Budget(NamedTuple):
    """The most that an attacker adds to each flow.

    Within it, any duration and any whole number of bytes and packets may be added, but no reply
    bytes to a flow that has no reply.
    """

    seconds: float
    bytes: int  # each way
    packets: int

    @property
    def amounts(self) -> tuple[float, float, float, float]:
        """The budget in the order of RAW."""
        return float(self.seconds), float(self.bytes), float(self.bytes), float(self.packets)


# Table 5 of Apruzzese et al., "AppCon: Mitigating Evasion Attacks to ML Cyber Detectors" (2020).
STEPS = (
    Budget(1, 1, 1),
    Budget(2, 2, 2),
    Budget(5, 8, 5),
    Budget(10, 16, 10),
    Budget(15, 64, 15),
    Budget(30, 128, 20),
    Budget(45, 256, 30),
    Budget(60, 512, 50),
    Budget(120, 1024, 100),
)
STEP_NAMES = ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")
DEFAULT_BUDGET = STEPS[-1]
# Twelve digits keep every sum exact in float64.
_FORM = re.compile(r"(\d{1,12}(?:\.\d+)?),(\d{1,12}),(\d{1,12})")


def pad(
    features: pl.DataFrame, amounts: Sequence[float | pl.Series] | pl.DataFrame
) -> pl.DataFrame:
    """Add to RAW either four amounts, in its order, or a frame's ADDED columns, row for row.

    Null adds nothing. The amounts are added as given, even reply bytes to a flow with no reply,
    and no other column changes.
    """
    added: Sequence[float | pl.Series] = (
        amounts.select(ADDED).fill_null(0).get_columns()
        if isinstance(amounts, pl.DataFrame)
        else amounts
    )
    return features.with_columns(
        pl.col(name) + more for name, more in zip(RAW_SIZES, added, strict=True)
    )


def parse_budget(budget: str | tuple[float, int, int]) -> Budget:
    """From "120,1024,100", the same three numbers, or the name of one of AppCon's steps."""
    text = budget if isinstance(budget, str) else ",".join(f"{n:.12g}" for n in budget)
    if text.upper() in STEP_NAMES:
        return STEPS[STEP_NAMES.index(text.upper())]
    if not (match := _FORM.fullmatch(text.replace(" ", ""))):
        raise InputError(
            f"budget {text}: give seconds, bytes and packets, such as 120,1024,100, or a step from"
            " I to IX"
        )
    return Budget(float(match[1]), int(match[2]), int(match[3]))
