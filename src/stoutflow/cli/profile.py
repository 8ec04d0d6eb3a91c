"""`stoutflow profile`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from stoutflow.cli import options
from stoutflow.errors import InputError
from stoutflow.files import kinds
lazy from stoutflow.formatting import format_count
lazy from stoutflow.run.profile import profile_applications, profile_sites

_RECORDING = re.compile(r"(\w[\w .+-]*)(?::(active|passive))?=(.+)", re.DOTALL)


def profile(
    context: Context,
    recordings: Annotated[
        list[str],
        Argument(
            metavar="NAME=INPUT...",
            help="An application and a recording of it alone. NAME:active=INPUT and"
            " NAME:passive=INPUT say how it was used; otherwise its flows are split by activity."
            " With --by-site: the logs themselves.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PROFILES", help="The file to write.")
    ],
    by_site: Annotated[
        bool,
        Option("--by-site", help="Learn from ordinary logs, for the sites that are used most."),
    ] = False,
    local: options.Local = None,
    since: options.Since = None,
    until: options.Until = None,
    tz: options.TimeZone = None,
) -> None:
    """Learn the ranges that applications' flows keep to, for `train --apps`."""
    grouped = {} if by_site else _grouped(recordings)
    given = [name for inputs in grouped.values() for name in inputs]
    options.guard(context, [(output, kinds.PROFILES)], given or recordings)
    if by_site:
        with options.reading(context, local, since, until, tz) as how:
            profiles, ledger = profile_sites(recordings, how)
        options.account(ledger)
    else:
        with options.reading(context, local, since, until, tz) as how:
            profiles, ledgers = profile_applications(grouped, how)
        for (application, use), ledger in zip(grouped, ledgers, strict=True):
            options.say(f"Read {application}" + (f" ({use})." if use else "."))
            options.account(ledger)
    profiles.write(output)
    for envelope in profiles.envelopes:
        low, high = envelope.ranges["bytes_per_packet"]
        options.console(output).print(
            f"{envelope.application} ({envelope.use}): {format_count(envelope.flows, 'flow')},"
            f" {low:,.0f} to {high:,.0f} bytes a packet",
            markup=False,
            highlight=False,
        )
    options.say(f"Wrote {format_count(len(profiles.envelopes), 'envelope')} to {output}.")


def _grouped(recordings: list[str]) -> dict[tuple[str, Any], list[str]]:
    """The inputs of each application and use."""
    grouped: dict[tuple[str, Any], list[str]] = {}
    for text in recordings:
        if not (match := _RECORDING.fullmatch(text)):
            raise InputError(f"{text!r} is not NAME=INPUT, NAME:active=INPUT or NAME:passive=INPUT")
        # Not every shell expands a ~ that follows an equals sign.
        path = str(Path.home()) + match[3][1:] if match[3].startswith("~/") else match[3]
        grouped.setdefault((match[1], match[2]), []).append(path)
    return grouped
