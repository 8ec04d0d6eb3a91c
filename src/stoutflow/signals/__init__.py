"""One module for each signal. Every subclass of `Signal` with a `name` runs in each scan."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from stoutflow.errors import InputError
from stoutflow.signals.core.signal import Signal

Thresholds = Mapping[str, Mapping[str, object]]  # by signal name, then by threshold key


@cache
def get_signal_classes() -> dict[str, type[Signal]]:
    """Return the signals by name, in the order of their signature ids."""
    modules = (import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    classes = {item for module in modules for item in vars(module).values() if type(item) is type}
    named = [item for item in classes if issubclass(item, Signal) and hasattr(item, "name")]
    return {signal.name: signal for signal in sorted(named, key=lambda s: s.signature_id)}


def create_signals(thresholds: Thresholds) -> list[Signal]:
    for name in thresholds.keys() - get_signal_classes().keys():
        raise InputError(
            f"there is no signal {name!r}; use one of {', '.join(get_signal_classes())}"
        )
    return [signal(thresholds.get(name)) for name, signal in get_signal_classes().items()]
