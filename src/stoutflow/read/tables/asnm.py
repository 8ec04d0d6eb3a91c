"""The ASNM tables of Homoliak et al. (TUN, NPBO and CDX), with TUN's column names."""

import re
from collections.abc import Sequence

import polars as pl

from stoutflow.errors import InputError
from stoutflow.flows.ledger import ReadContext
from stoutflow.read.tables.table import Layout

DIRECT, OBFUSCATED, LEGITIMATE = "direct", "obfuscated", "legitimate"
_CLASSES = {"1": DIRECT, "2": OBFUSCATED, "3": LEGITIMATE}
_CLASSES |= {"true": "attack", "false": LEGITIMATE, "0": LEGITIMATE}

# Maps NPBO's names, after capitalizing the first letter, to TUN's.
_CANONICAL_NAMES = {
    r"^RstAckCnt<(\w+)>": r"ConTcpRstAck\1",
    r"^(\w+Cnt)<(\w+)>": r"ConTcp\1\2",
    r"^CntAck": "CntACK",
    r"^RatInout": "RatInOut",
    r"(?<=PktLen)Src$|Upload$|(?<=^SumPkt)From$": "Out",
    r"(?<=PktLen)Dst$|Download$|(?<=^SumPkt)To$": "In",
    r"^CntPktSFrom": "CntPktsOut",
    r"^CntPktSTo": "CntPktsIn",
    r"^PolynomIndexes": "PolyInd",
    r"^PolynomTimestamps": "PolyTime",
    r"^FourCoefs": "Four",
    r"(All)?Neg\b": "AllN",
}
# The laboratory artifacts that the paper removes, plus ids and timestamps.
is_leaking_column = re.compile(
    r"(?i)id(\.\d+)?|index|unnamed: \d+|label.*"
    r"|(src|dst)(ip|port|mac|ipinvlan)|\w+ttl(in|out)|tses(start|end)|partofday"
).fullmatch
_FOURIER_IN = r"(?i)FourGon(Modul|Angle)In\["


def _matches_header(names: Sequence[str]) -> bool:
    return any(name.startswith("label") for name in names) and "bytes3wh2fin" in names


def _normalize_name(name: str) -> str:
    if name.lower().startswith(("label", "id")):
        return name.lower()
    name = name[:1].upper() + name[1:]
    for pattern, replacement in _CANONICAL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _classify_labels(labels: pl.Series) -> pl.DataFrame:
    """A label such as "2_Apache" is its own class; its prefix determines `malicious`."""
    code = labels.str.to_lowercase().str.extract(r"^([^_]+?)(?:[.,]0+)?(?:_|$)")
    kind = code.replace_strict(_CLASSES, default=None, return_dtype=pl.String)
    if labels.name.startswith("label_poly"):
        return pl.DataFrame({"class": labels, "malicious": kind != LEGITIMATE})
    if labels.name == "label_2":  # here 1 means true, not a direct attack
        kind = kind.replace(DIRECT, "attack")
    return pl.DataFrame({"class": kind, "malicious": kind != LEGITIMATE})


def _repair_shifted_rows(rows: pl.DataFrame, context: ReadContext) -> pl.DataFrame:
    """Realign rows without inbound packets, where each inbound Fourier vector is one empty cell."""
    names = rows.columns
    vectors = [name for name in names if re.match(_FOURIER_IN, name)]
    shift = len(vectors) - 2
    if shift <= 0:
        return rows
    first = names.index(vectors[0])
    gap = pl.all_horizontal(pl.col(r"^(?i)FourGonModulIn\[[01]\]$").is_null())
    in_order = pl.all_horizontal(pl.col(*vectors[:2], *names[-shift:]).is_null())
    # If both vectors are entirely empty, the values are missing, not shifted.
    filled = pl.any_horizontal(pl.col(vectors).is_not_null())
    shifted, repairable = rows.select(shifted=gap & filled, repairable=in_order)
    if (shifted & ~repairable).any():
        raise InputError(
            f"{context.name}: rows with shifted cells can be mended only with the original's "
            "columns, in their order"
        )
    if not shifted.any():
        return rows
    sources = [pl.lit("0")] * len(vectors) + [pl.col(name) for name in names[first + 2 : -shift]]
    context.warn(f"rows with shifted cells, moved back: {shifted.sum():,}")
    return rows.with_columns(
        pl.when(shifted).then(source).otherwise(name).alias(name)
        for name, source in zip(names[first:], sources, strict=True)
    )


ASNM = Layout(
    name="ASNM",
    matches_header=_matches_header,
    labels=("label_3", "label", "label_2", "label_poly", "label_poly_s", "label_poly_o"),
    classify=_classify_labels,
    leaks=is_leaking_column,
    rename=_normalize_name,
    missing_field_counts=(18, 38),  # 2 cells replace two vectors of 10 coefficients (CDX: 20)
    repair=_repair_shifted_rows,
)
