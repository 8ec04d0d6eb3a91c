"""Classification of label values by their text, for flows and tables."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Literal

from stoutflow.formatting import format_truncated_list

# "named" is any other text: an attack name, if the column also has a benign value.
LabelMeaning = Literal["benign", "malicious", "named", "unclear"]

BENIGN_LABELS = ["benign", "normal", "legitimate", "clean"]
BOOLEAN_LABELS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
MISSING_LABELS = ["", "-", "?", "na", "n/a", "#n/a", "nan", "null", "(empty)"]
MISSING_LABELS += ["unknown", "background", "unlabelled", "unlabeled"]
NUMBER_PATTERN = r"^[-+]?[\d.,]+$"
_ATTACK_PATTERN = "attacks?|malicious|anomal(y|ous)|abnormal|malware|bot(net)?|intrusion"
_HARMFUL_PATTERN = (
    f"{_ATTACK_PATTERN}|infected|compromised|threat|evil|bad|suspicious|harmful|d?dos|c2|spam"
)
_NEUTRAL_PATTERN = (
    "labels?|class(es)?|target|y|(ground)? ?truth|gt|kind|type|category|verdict|binary"
)
_AMBIGUOUS_PATTERN = re.compile(
    r"\b(benign|normal|legit|clean|allow|trust|permit|accept|harmless|white ?list|authori[sz]ed)"
    r"|\b(ok(ay)?|good(ware)?|safe|pass(ed)?|fine|valid|regular|genuine|innocent|friendly|natural"
    r"|baseline|healthy|usual|ham|inlier|negative|neg|other|background|unknown|none|no|not|non)\b"
    rf"|\b(no[nt]?|un)({_HARMFUL_PATTERN})|\bfalse ?(positive|alarm)|\b({_HARMFUL_PATTERN}) ?free\b"
)
_MAX_DISPLAYED_VALUES = 6


def normalize_label(value: str) -> str:
    """Lower-case `value`, and strip KDD's trailing "." or the ".0" of a float column."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", value.strip()).removesuffix(".").lower()


def classify_label(value: str, column: str, benign: str = "") -> LabelMeaning | None:
    """Return None if `value` is no label. `benign` lists the user's values, comma-separated."""
    key = normalize_label(value)
    if benign and key in map(normalize_label, benign.split(",")):
        return "benign"
    if key in MISSING_LABELS:
        return None
    if benign:
        return "malicious"
    if key in BOOLEAN_LABELS:
        return (
            ("malicious" if BOOLEAN_LABELS[key] else "benign")
            if _is_attack_column(column)
            else "unclear"
        )
    if key in BENIGN_LABELS:
        return "benign"
    if re.match(NUMBER_PATTERN, key) or _AMBIGUOUS_PATTERN.search(_split_words(value)):
        return "unclear"
    return "malicious" if re.fullmatch(_ATTACK_PATTERN, key) else "named"


def are_labels_unambiguous(
    meanings: Mapping[str, LabelMeaning], *, any_names: bool = False
) -> bool:
    """Whether the values alone identify the benign rows.

    With `any_names`, as for a known table, all values may be attack names.
    """
    categories, flags = (
        set(meanings.values()),
        [normalize_label(value) in BOOLEAN_LABELS for value in meanings],
    )
    lacks_benign = "named" in categories and "benign" not in categories and not any_names
    return "unclear" not in categories and not lacks_benign and (all(flags) or not any(flags))


def describe_labels(column: str, meanings: Mapping[str, LabelMeaning]) -> str:
    benign = [value for value in meanings if meanings[value] == "benign"]
    classes = {"Malicious": meanings.keys() - set(benign), "Benign": benign}
    sentences = (
        f"{name}: {format_label_values(values, 2 * _MAX_DISPLAYED_VALUES) or 'none'}."
        for name, values in classes.items()
    )
    return f"Labels are from the column {column}. {' '.join(sentences)}"


def format_label_values(values: Iterable[str], max_count: int = _MAX_DISPLAYED_VALUES) -> str:
    return format_truncated_list([repr(value[:30]) for value in sorted(values)], max_count)


def _is_attack_column(column: str) -> bool:
    """Whether 1 means an attack. An allowlist, since names like `allowed` are open-ended."""
    words = _split_words(column)
    return bool(
        re.search(rf"\b({_HARMFUL_PATTERN}|{_NEUTRAL_PATTERN})\b", words)
    ) and not _AMBIGUOUS_PATTERN.search(words)


def _split_words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    return re.sub(r"[\W_]+|(?<=[a-z]{2})(?=\d)", " ", spaced)
