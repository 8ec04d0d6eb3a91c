"""`stoutflow obfuscate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stoutflow.cli import options
from stoutflow.errors import InputError
from stoutflow.evade.techniques import TECHNIQUES, Conditions
lazy from stoutflow.evade.packets import obfuscate_capture

_LISTED = "; ".join(f"{name}: {given.description}" for name, given in TECHNIQUES.items())
Correlation = Annotated[float | None, Option(metavar="R", help="Between successive packets.")]


def obfuscate(
    capture: Annotated[Path, Argument(metavar="CAPTURE", help="A pcap or pcapng file.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="A .pcap or .pcapng file.")
    ],
    technique: Annotated[str | None, Option(metavar="a..q", help=f"{_LISTED}.")] = None,
    delay: Annotated[float | None, Option(metavar="SECONDS", help="The mean delay.")] = None,
    jitter: Annotated[
        float | None, Option(metavar="SECONDS", help="Its deviation, or half its range if uniform.")
    ] = None,
    distribution: Annotated[
        str | None, Option(metavar="NAME", help="Of the delay: normal (default) or uniform.")
    ] = None,
    delay_correlation: Correlation = None,
    loss: Annotated[float | None, Option(metavar="RATE", help="Lost: 0.25 is 25%.")] = None,
    loss_correlation: Correlation = None,
    corruption: Annotated[float | None, Option(metavar="RATE", help="Damaged.")] = None,
    corruption_correlation: Correlation = None,
    duplication: Annotated[float | None, Option(metavar="RATE", help="Seen twice.")] = None,
    reordering: Annotated[float | None, Option(metavar="RATE", help="Held back.")] = None,
    reordering_correlation: Correlation = None,
    reordering_delay: Annotated[
        float | None, Option(metavar="SECONDS", help="For how long. Default: 0.01.")
    ] = None,
    mtu: Annotated[int | None, Option(metavar="BYTES", help="The largest IP packet.")] = None,
    host: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="Only connections from these clients; repeatable."),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Rewrite a capture as if its TCP clients had a worse network. Nothing is sent."""
    arguments = locals()
    changes = {name: arguments[name] for name in vars(Conditions()) if name in arguments}
    changes = {name: value for name, value in changes.items() if value is not None}
    if technique is None and not changes:
        raise InputError("give --technique (a to q), or a condition such as --delay or --loss")
    if technique is not None and technique.lower() not in TECHNIQUES:
        raise InputError(f"there is no technique {technique!r}; they are a to q (see --help)")
    conditions = replace(TECHNIQUES[technique.lower()] if technique else Conditions(), **changes)

    summary = obfuscate_capture(capture, output, conditions, seed, hosts=host or ())
    options.say(*summary.lines(), f"Wrote {summary.written:,} packets to {output}.")
