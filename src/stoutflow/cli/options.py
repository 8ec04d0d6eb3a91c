"""Options that several commands share, and what is done with them."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
lazy from rich.console import Console

from stoutflow.errors import InputError
from stoutflow.files import kinds
lazy from stoutflow.files.inputs import expand_inputs
lazy from stoutflow.files.outputs import Output, check_outputs
lazy from stoutflow.flows.ledger import Ledger
lazy from stoutflow.flows.times import parse_duration
lazy from stoutflow.flows.zones import check_zone_paths
lazy from stoutflow.read.formats.zeek_events import find_sibling_logs
lazy from stoutflow.read.options import ReadOptions
lazy from stoutflow.read.reader import resolve_inputs
lazy from stoutflow.report.account import records, skipped
lazy from stoutflow.report.progress import show_progress
lazy from stoutflow.report.terminal import Terminal
lazy from stoutflow.report.text import plain
lazy from stoutflow.state.retention import Retention

Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Files, folders, globs, or - for standard input.")
]
InputsOrState = Annotated[
    list[str] | None,
    Argument(
        metavar="[INPUT...]", help="Files, folders, globs, or -. With --state, none is needed."
    ),
]
Local = Annotated[
    list[str] | None,
    Option(metavar="CIDR", help="A network of yours; repeatable. Inferred if not given."),
]
Since = Annotated[
    str | None, Option(metavar="TIME", help="Skip flows that end earlier: 2024-05-17T09:30, 24h.")
]
Until = Annotated[str | None, Option(metavar="TIME", help="Skip flows that start then or later.")]
TimeZone = Annotated[
    str | None, Option("--tz", metavar="ZONE", help="Zone of times that name none. Default: UTC.")
]
Zones = Annotated[
    list[str] | None,
    Option(
        "--zone",
        metavar="NAME=PATH",
        help="The inputs under PATH are a network with its own private addresses; repeatable.",
    ),
]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write JSON.")]
HtmlFile = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Also write a self-contained HTML report.")
]
Labels = Annotated[
    Path | None, Option(metavar="RULES", help="Label rules, which overrule the data's own labels.")
]
Label = Annotated[
    str | None, Option(metavar="COLUMN", help="A table's label column, or COLUMN=BENIGN_VALUE,...")
]
Family = Annotated[
    str | None, Option(metavar="COLUMN", help="The column of a table that names the attacks.")
]
DropColumn = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Leave out of a table's features. Repeatable.")
]
KeepColumn = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Use as a feature, though it seems to leak. Repeatable."),
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")]
AllowFile = Annotated[
    Path | None, Option("--allow", metavar="FILE", help="Rules that hide known noise.")
]
IocFile = Annotated[
    Path | None, Option("--ioc", metavar="FILE", help="Addresses, networks and names to look for.")
]
AssetFile = Annotated[
    Path | None,
    Option("--assets", metavar="FILE", help="Names, roles and addresses of your hosts."),
]
AsnFile = Annotated[
    Path | None,
    Option("--asn", metavar="FILE", help="Owners of addresses: an ASN file in MaxMind DB format."),
]
ListsFolder = Annotated[
    Path | None,
    Option("--lists", metavar="DIR", help="Newer public lists: a copy of MISP's warning lists."),
]
ServerNames = Annotated[
    bool, Option("--names/--no-names", help="Read server names from DNS, TLS and HTTP.")
]
ALERTS = Option(
    metavar="FILE",
    envvar="STOUTFLOW_ALERTS",
    show_default=False,  # the configuration's may be a webhook's secret address
    help="Send EVE alerts to a file, -, syslog://HOST:PORT, or webhook+URL, slack+URL or teams+URL."
    " Put ecs: first for ECS.",
)
StateFolder = Annotated[
    Path | None,
    Option("--state", metavar="DIR", help="The folder that keeps flows, findings and decisions."),
]
KeepFlows = Annotated[
    str | None, Option(metavar="TIME", help="How long the state keeps flows. Default: 30d.")
]
KeepSummaries = Annotated[
    str | None, Option(metavar="TIME", help="How long it keeps summaries. Default: 365d.")
]
KeepSize = Annotated[float | None, Option(metavar="GB", help="How large it may grow. Default: 50.")]
ModelFile = Annotated[
    Path | None,
    Option("--model", metavar="MODEL", help="Add the evidence of a model from `train`."),
]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Work on a Dask cluster: its scheduler's address, or local."),
]
TableFile = Annotated[
    Path, Option("--output", "-o", metavar="FILE", help="A .csv, .jsonl or .parquet file.")
]


def guard(
    context: Context,
    outputs: Iterable[Output],
    inputs: list[str],
    *other_inputs: Path | None,
    state: Path | None = None,
) -> None:
    """Before any work, refuse outputs that cannot be written or would destroy something."""
    outputs = list(outputs)
    existing = [path for path, _ in outputs if path and os.path.isfile(path)]  # noqa: PTH113
    logs = _list_logs_at_risk(inputs, existing) if inputs and existing else []
    others = [*(name for name in inputs if name == "-"), *other_inputs, context.obj.path]
    check_outputs(outputs, [*logs, *others], state)


def _list_logs_at_risk(inputs: list[str], outputs: list[Path]) -> list[Path]:
    """Telling a log from another file opens it, so do that only for inputs that are `outputs`."""

    def is_output(path: Path | None) -> bool:
        return path is not None and any(map(path.samefile, outputs))

    items: list[Any] = expand_inputs(inputs)
    if not any(map(is_output, find_sibling_logs(item.path for item in items if item.path))):
        items = [item for item in items if is_output(item.path)]
    logs = resolve_inputs(items) if items else []
    return [*logs, *find_sibling_logs(logs)]


def parse_zones(
    context: Context, values: list[str] | None, inputs: list[str] | None, follow: bool = False
) -> list[tuple[str, Path]]:
    """Parse --zone. The configuration's zones do not apply to a command that has no inputs."""
    source = context.get_parameter_source("zone")
    if not values or (not inputs and source and source.name == "DEFAULT_MAP"):
        return []
    pairs = [value.partition("=")[::2] for value in values]
    for value, pair in zip(values, pairs, strict=True):
        if not all(pair):
            raise InputError(f"--zone {value!r} must be NAME=PATH, such as branch=logs/branch")
    # A shell does not expand a tilde after the equals sign.
    zones = [(name, os.path.expanduser(path)) for name, path in pairs]  # noqa: PTH111
    return check_zone_paths(zones, inputs or (), follow=follow)


@contextmanager
def reading(
    context: Context,
    local: list[str] | None,
    since: str | None,
    until: str | None,
    tz: str | None,
    **more: Any,
) -> Iterator[ReadOptions]:
    """The reading options, with progress shown for as long as the block runs."""
    with show_progress() as update:
        yield ReadOptions(
            local or (), since, until, tz, update, columns=context.obj.columns, **more
        )


def retention(flows: str | None, summaries: str | None, size: float | None) -> Retention | None:
    if flows is None and summaries is None and size is None:
        return None
    first, second = (None if text is None else parse_duration(text) for text in (flows, summaries))
    return Retention(first, second, size and size * 1e9)


def fail_on(messages: Sequence[str]) -> None:
    """The last message, if there is any, ends the command as an error."""
    if messages:
        say(*messages[:-1])
        raise InputError(messages[-1])


def reports(json: Path | None, html: Path | None) -> list[Output]:
    return [(json, kinds.JSON_REPORT), (html, kinds.HTML_REPORT)]


def account(ledger: Ledger, *outcome: str) -> None:
    """Say on stderr what was read and what came of it, for commands that print no report."""
    reasons = (f"Skipped {skipped(*entry)}" for entry in ledger.reasons.items())
    say(*ledger.warnings, *reasons, f"Records: {records(ledger)}.", *outcome)


def say(*lines: str) -> None:
    with suppress(BrokenPipeError):  # that nobody listens must not stop the work
        for line in lines:
            print(plain(line), file=sys.stderr)


def console(*outputs: Path | None) -> Console:
    """Where to print a report: stdout, unless one of the outputs has taken it."""
    return Terminal(stderr=Path("/dev/stdout") in outputs)
