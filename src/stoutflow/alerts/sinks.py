"""The sink that a value of `--alerts` names."""

import re

from stoutflow.alerts.delivery import FileSink, OutputSink, Sink
from stoutflow.alerts.syslog import SyslogSink
from stoutflow.errors import InputError
lazy from stoutflow.alerts.webhook import ChatSink, JsonSink


def sink_for(name: str) -> Sink:
    """No refusal quotes an address: a mistyped one still holds the secret."""
    sink = _sink(name.removeprefix("ecs:"))
    sink.ecs = name.startswith("ecs:")
    if sink.ecs and sink.takes_all_at_once:
        raise InputError(f"{sink.name} takes messages for people: leave out ecs:")
    return sink


def _sink(name: str) -> Sink:
    if name in ("-", "/dev/stdout"):
        return OutputSink()
    if name and not re.search(r"://|\bhttps?:/|^(webhook|slack|teams)\+.*/", name):
        return FileSink(name)
    if re.match(r"syslog(\+tcp)?://", name, re.IGNORECASE):
        return SyslogSink(name)
    kind, _, address = name.partition("+")
    if kind in ("webhook", "slack", "teams"):
        return JsonSink(address) if kind == "webhook" else ChatSink(address, kind.title())
    raise InputError(
        "alerts go to a file, -, syslog://HOST:PORT, syslog+tcp://HOST:PORT, syslog:///dev/log, "
        "webhook+https://..., slack+https://... or teams+https://..."
    )
