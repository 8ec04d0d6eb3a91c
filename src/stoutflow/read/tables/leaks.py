"""Detects columns that leak the label, by their content. A strong predictor is not a leak."""

import re
from collections import defaultdict
from collections.abc import Collection

import polars as pl
import polars.selectors as cs

from stoutflow.flows.labels import BENIGN_LABELS
from stoutflow.read.delimited import normalize_column_name

_UNIQUE_VALUES, _ROW_NUMBER = "has a different value in each row", "is a row number"
_DUPLICATE_LABEL, _ATTACK_NAME, _ORDERED_TIMES = (
    "is a second label",
    "names the attack",
    "holds times in label order",
)
CONTENT_REASONS = (_UNIQUE_VALUES, _ROW_NUMBER, _DUPLICATE_LABEL, _ATTACK_NAME, _ORDERED_TIMES)

_MIN_ROW_COUNT, _MIN_CLASS_ROWS = 30, 5  # below these, a column may match by chance
_MAX_MISMATCH_RATE = 0.001  # per class, in a copy of the label
_MAX_WORD_MISMATCH_RATE = 0.1  # if the column's values are label words
_MAX_ATTACK_CODES = 32  # distinct integers that may encode attack types
_MIN_ROWS_PER_VALUE = 5  # on average
_MIN_EXPECTED_COLLISIONS = 10  # among measured values; an id has none
_MAX_TRANSITION_RATIO = 0.1  # label transitions, relative to a random order
_EPOCH_RANGE_SECONDS, _YEAR_SECONDS = (9e8, 2.2e9), 3.2e7  # 1998 to 2039
# A protocol or state may occur only in attacks, so these are exempt. `anomaly_flag` is not.
_TRAFFIC_PREFIXES = (
    "ip|tcp|udp|l[347]|app(lication)?|network|transport|conn(ection)?|flow|session"
    "|src|dst|source|destination|orig|resp|client|server|fwd|bwd|fin|syn|rst|psh|ack|urg|ece|cw[er]"
)
_TRAFFIC_FEATURE = re.compile(
    rf"(({_TRAFFIC_PREFIXES})_)*(proto(col)?(_type)?|service|state|flags?|history)"
)


def find_content_leaks(
    features: pl.DataFrame, malicious: pl.Series, exempt: Collection[str] = ()
) -> dict[str, str]:
    """Return the reason for each leaking column. `exempt` columns are known to be features."""
    if features.height < _MIN_ROW_COUNT:
        return {}
    reasons = {
        column.name: _detect_identifier(column) or _detect_label_copy(column, malicious)
        for column in features
        if column.name not in exempt and not _is_traffic_feature(column.name)
    }
    for names in _find_one_hot_groups(features, exempt):
        decoded = pl.select(pl.coalesce(pl.when(features[n] == 1).then(pl.lit(n)) for n in names))
        if reason := _detect_label_copy(decoded.to_series(), malicious):
            reasons |= dict.fromkeys(names, reason)
    return {name: reason for name, reason in reasons.items() if reason}


def _is_traffic_feature(name: str) -> bool:
    return bool(_TRAFFIC_FEATURE.fullmatch(normalize_column_name(name)))


def _find_one_hot_groups(features: pl.DataFrame, exempt: Collection[str]) -> list[list[str]]:
    """Find mutually exclusive 0/1 columns with a common prefix, as `get_dummies` produces."""
    groups = defaultdict(list)
    for column in features.select(cs.float()):
        prefixes = [column.name[: match.start()] for match in re.finditer("[_=]", column.name)]
        is_traffic = any(map(_is_traffic_feature, prefixes))
        if not is_traffic and column.name not in exempt and column.is_in([0.0, 1.0]).all():
            for prefix in prefixes:
                groups[prefix].append(column.name)
    candidates = (names for names in groups.values() if len(names) > 1)
    return [names for names in candidates if (features[names].sum_horizontal() <= 1).all()]


def _detect_identifier(column: pl.Series) -> str | None:
    row_count = len(column)
    if column.dtype == pl.String:
        return _UNIQUE_VALUES if column.n_unique() == row_count else None
    # Row numbers restart where numbered tables were concatenated.
    if (column.diff() == 1).sum() > 0.9 * row_count:
        return _ROW_NUMBER
    # Shuffled or sampled row numbers are still too dense to be distinct by chance.
    dense = _compute_range(column) < row_count**2 / (2 * _MIN_EXPECTED_COLLISIONS)
    numbered = dense and column.head(1000).is_unique().all() and (column % 1 == 0).all()
    return _ROW_NUMBER if numbered and column.n_unique() == row_count else None


def _detect_label_copy(column: pl.Series, malicious: pl.Series) -> str | None:
    attacks, benign = column.filter(malicious), column.filter(~malicious)
    if min(len(attacks), len(benign)) < _MIN_CLASS_ROWS:
        return None
    if column.dtype == pl.String:
        has_label_words = 2 * benign.str.to_lowercase().is_in(BENIGN_LABELS).sum() > len(benign)
        max_overlap = _MAX_WORD_MISMATCH_RATE if has_label_words else _MAX_MISMATCH_RATE
        categorical = column.n_unique() * _MIN_ROWS_PER_VALUE <= len(column)
        leaks = categorical and _are_disjoint(attacks, benign, max_overlap)
    elif _is_epoch_column(column):
        return _ORDERED_TIMES if _is_ordered_by_label(column, malicious) else None
    else:
        # A measurement varies among benign rows, whereas a class code is constant.
        benign_code = benign.head(1000).mode()[0]
        constant = benign.ne_missing(benign_code).sum() <= _MAX_MISMATCH_RATE * len(benign)
        coded = constant and attacks.n_unique() <= _MAX_ATTACK_CODES and (attacks % 1 == 0).all()
        leaks = coded and attacks.eq_missing(benign_code).sum() <= _MAX_MISMATCH_RATE * len(attacks)
    if not leaks:
        return None
    return _DUPLICATE_LABEL if attacks.n_unique() <= 2 else _ATTACK_NAME


def _are_disjoint(attacks: pl.Series, benign: pl.Series, max_overlap: float) -> bool:
    """Return whether each value, including null, occurs in one class, within `max_overlap`."""
    attack_shares, benign_shares = (
        values.alias("value").value_counts(normalize=True, name="share")
        for values in (attacks, benign)
    )
    shared = attack_shares.join(benign_shares, on="value", nulls_equal=True)
    overlap = shared.select(pl.min_horizontal("share", "share_right").sum()).item()
    return bool(overlap <= max_overlap)


def _is_epoch_column(column: pl.Series) -> bool:
    first = column.head(1000).drop_nulls().first()
    unit = 1000 ** ((len(str(int(first))) - 9) // 3) if isinstance(first, float) else 0
    in_range = unit >= 1 and (column / unit).is_between(*_EPOCH_RANGE_SECONDS).all()
    return in_range and _compute_range(column) < _YEAR_SECONDS * unit


def _is_ordered_by_label(column: pl.Series, malicious: pl.Series) -> bool:
    labels = malicious.gather(column.arg_sort()).drop_nulls()
    attack_count = int(labels.sum())
    expected_transitions = 2 * attack_count * (len(labels) - attack_count) / len(labels)
    return labels.rle().len() - 1 <= max(_MAX_TRANSITION_RATIO * expected_transitions, 1)


def _compute_range(column: pl.Series) -> float:
    return float(column.to_frame().select(pl.first().max() - pl.first().min()).item() or 0)
