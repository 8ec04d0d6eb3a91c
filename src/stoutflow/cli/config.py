"""The configuration file: defaults for the options that people repeat."""

import difflib
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoutflow.errors import InputError
from stoutflow.files.text import read_text
lazy from stoutflow.read.mapping import check_settings

# Options that take one of these name a file or folder, which is relative to the configuration.
_PATHS = ("DIR", "FILE", "INPUT", "MODEL", "PROFILES", "RULES")
_LARGEST_FILE = 1_000_000
# The parser's time and memory grow with the square of a key's parts. No setting has over three.
_MOST_DOTS = 32
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_DOTS}}}"""
)


@dataclass(frozen=True)
class Configuration:
    path: Path | None = None
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # by command and parameter
    signals: dict[str, dict[str, Any]] = field(default_factory=dict)  # thresholds, by signal
    columns: dict[str, str] = field(default_factory=dict)  # which is which, in a table of flows


def default_path() -> Path | None:
    """Never one in the working folder: that may be a case's, and an allow rule hides findings."""
    if (named := os.environ.get("STOUTFLOW_CONFIG")) is not None:
        return Path(named) if named else None
    home = os.environ.get("XDG_CONFIG_HOME") or Path("~/.config").expanduser()
    path = Path(home, "stoutflow/config.toml")
    return path if os.access(path, os.R_OK) else None


def read_configuration(path: Path, commands: dict[str, Any]) -> Configuration:
    """A command's defaults come from its own table, else from the top level."""
    settings = _settings(path)
    signals = settings.pop("signals", {})
    if not (isinstance(signals, dict) and all(isinstance(s, dict) for s in signals.values())):
        raise InputError(f"{path}: put a signal's thresholds under [signals.NAME]")
    columns = _columns(path, settings.pop("columns", {}))
    options = {name: _options(command) for name, command in commands.items()}
    shared = {key: value for key, value in settings.items() if not isinstance(value, dict)}
    _check(path, shared, {key for known in options.values() for key in known}, "option")
    _check(path, settings.keys() - shared.keys(), set(commands), "command")
    defaults = {}
    for name, known in options.items():
        own = settings[name] if isinstance(settings.get(name), dict) else {}
        _check(path, own, set(known), f"option of {name}")
        defaults[name] = {
            known[key].name: _value(path, key, value, known[key])
            for key, value in (shared | own).items()
            if key in known
        }
    return Configuration(path, defaults, signals, columns)


def _columns(path: Path, given: Any) -> dict[str, str]:
    if not isinstance(given, dict):
        raise InputError(f"{path}: put a table's columns under [columns]")
    if given:
        try:
            check_settings(given)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return given


def _settings(path: Path) -> dict[str, Any]:
    text = read_text(path, _LARGEST_FILE, "configuration")
    if _LONG_KEY.search(text):
        raise InputError(f"{path}: a key has more parts than the limit of {_MOST_DOTS}")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: lists or tables are nested too deeply") from None
    except ValueError as error:  # also for a number of thousands of digits
        raise InputError(f"{path} is not TOML: {error}") from error


def _options(command: Any) -> dict[str, Any]:
    spellings = ((name, option) for option in command.params for name in option.opts)
    return {name[2:]: option for name, option in spellings if name.startswith("--")}


def _check(path: Path, keys: Any, known: set[str], what: str) -> None:
    for key in sorted(set(keys) - known):
        close = difflib.get_close_matches(key, known, n=1)
        raise InputError(
            f"{path}: {key!r} is no {what}" + (f"; did you mean {close[0]}?" if close else "")
        )


def _value(path: Path, key: str, value: Any, option: Any) -> Any:
    values = value if isinstance(value, list) else [value]
    if len(values) != 1 and not option.multiple:
        raise InputError(f"{path}: {key} takes one value, not a list")
    texts = [item if isinstance(item, bool) else str(item) for item in values]
    if option.metavar in _PATHS:
        texts = [_beside(path, str(text)) for text in texts]
    elif option.metavar == "NAME=PATH":
        parts = (str(text).partition("=") for text in texts)
        texts = [
            name + equals + (target and _beside(path, target)) for name, equals, target in parts
        ]
    return texts if option.multiple else texts[0]


def _beside(path: Path, name: str) -> str:
    if name.startswith("ecs:"):  # the form of --alerts, before its place
        return "ecs:" + _beside(path, name.removeprefix("ecs:"))
    is_stream = name == "-" or "://" in name
    return name if is_stream else str(path.parent / Path(name).expanduser())
