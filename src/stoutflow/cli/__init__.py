"""The command line. Commands import their machinery when run, so that --help is quick."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated
lazy from importlib.metadata import version

import typer

from stoutflow.cli import (
    audit,
    compare,
    decide,
    demo,
    flows,
    obfuscate,
    options,
    profile,
    reproduce,
    scan,
    score,
    serve,
    show,
    signals,
    train,
    watch,
)
from stoutflow.cli.config import Configuration, default_path, read_configuration
from stoutflow.errors import InputError
lazy from stoutflow.report.text import plain

_COMMANDS = (
    scan.scan,
    serve.serve,
    show.show,
    decide.decide,
    decide.decisions,
    signals.signals,
    flows.flows,
    train.train,
    score.score,
    audit.audit,
    watch.watch,
    compare.compare,
    profile.profile,
    obfuscate.obfuscate,
    reproduce.reproduce,
    demo.demo,
)


def _print_version(asked: bool) -> None:
    if asked:
        print("stoutflow", version("stoutflow"))
        raise typer.Exit


def _overview(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Defaults for options. Default: ~/.config/stoutflow/config.toml"
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version)
    ] = False,
) -> None:
    """Find compromised hosts in network flows."""
    # Polars's allocator otherwise returns memory so eagerly that a tenth of a run is page faults.
    # A model's features come and go so fast that two seconds' worth would be hundreds of MB.
    wait = 300 if context.invoked_subcommand in ("train", "score", "audit") else 2000
    os.environ.setdefault("_RJEM_MALLOC_CONF", f"dirty_decay_ms:{wait},muzzy_decay_ms:0,narenas:1")
    context.obj = Configuration()
    if path := config or default_path():
        context.obj = read_configuration(path, vars(typer.main.get_command(app))["commands"])
        context.default_map, command = context.obj.defaults, context.invoked_subcommand or ""
        if context.obj.defaults.get(command) or context.obj.signals or context.obj.columns:
            options.say(f"Taking defaults from {path}.")


def _create_app(commands: Sequence[Callable[..., None]]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_overview)
    for command in commands:
        app.command()(command)
    return app


app = _create_app(_COMMANDS)


def main() -> None:
    # Importing the libraries makes a million lasting objects. Searching them for cycles, again and
    # again and once more on leaving, takes a quarter of a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Leave by an exception, so that working files and half-written outputs are removed.
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"):
        # One that the parent ignores, as nohup does, stays ignored.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    # Typer builds a validator for each option of each command, so omit those that will not run.
    invoked = [command for command in _COMMANDS if [command.__name__] == sys.argv[1:2]]
    try:
        _create_app(invoked or _COMMANDS)(prog_name="stoutflow")
    except InputError as error:
        print(f"stoutflow: {plain(str(error))}", file=sys.stderr)
        sys.exit(2)
