"""What all public functions do for a caller in Python, who sees no standard error."""

import re
import sys
import warnings
from collections.abc import Callable
from functools import wraps

from stoutflow.errors import InputError, InputWarning
from stoutflow.flows.ledger import Ledger
from stoutflow.notebook import attach_display
from stoutflow.report import account
from stoutflow.report.text import plain

_CONFIGURED = {
    r"the configuration names under \[columns\]": "columns= names",
    r"under \[columns\]( in the configuration)?": "in columns=",
    r"\[columns\] has": "columns= has",
}


def public[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            result = function(*args, **kwargs)
        except InputError as error:
            error.args = (_for_python(str(error)),)
            raise
        attach_display(result)
        if isinstance(ledger := getattr(result, "__dict__", {}).get("input"), Ledger):
            tell(ledger)
        return result

    call.__module__ = "stoutflow"  # where pickle finds this one
    return call


def tell(ledger: Ledger, *more: str) -> None:
    """Warns of what may be a loss. Sound records that are no flows are only counted."""
    skipped = (account.skipped(*entry) for entry in ledger.reasons.items() if entry[1].damaged)
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("stoutflow."):
        level, frame = level + 1, frame.f_back  # the warning points at the caller's own line
    for line in (*ledger.warnings, *(f"Skipped {text}" for text in skipped), *more):
        warnings.warn(plain(_for_python(line)), InputWarning, stacklevel=level)


def _for_python(message: str) -> str:
    """Python reads no configuration file."""
    for pattern, words in _CONFIGURED.items():
        message = re.sub(pattern, words, message)
    return message
