"""`stoutflow signals`."""

from typer import Context

lazy from stoutflow.signals import create_signals
lazy from stoutflow.signals.core.thresholds import Weight


def signals(context: Context) -> None:
    """List the signals and their thresholds.

    The list has the form of the configuration file.
    """
    for signal in create_signals(context.obj.signals):
        print(f"# {signal.finds}.\n[signals.{signal.name}]")
        for key, threshold in signal.thresholds().items():
            value, why = getattr(signal, key), threshold.why
            if isinstance(value, Weight):
                span = " (none at {:,g}, all at {:,g})".format(*value.span) if value.span else ""
                value, why = value.value, f"Points: {why[0].lower()}{why[1:]}{span}"
            print(f"{key} = {value:g}  # {why}")
        print()
