"""Learning application profiles, from recordings of each application or from ordinary logs."""

from collections.abc import Mapping
from dataclasses import replace

from stoutflow.execution.flows import open_flows
from stoutflow.flows.ledger import Ledger
from stoutflow.learn.appcon.profiles import Profiles, Recording, Use, learn_profiles
from stoutflow.learn.appcon.sites import TRIM, site_recordings
from stoutflow.read.options import Inputs, ReadOptions


def profile_sites(logs: Inputs, options: ReadOptions) -> tuple[Profiles, Ledger]:
    with open_flows(logs, replace(options, names=True)) as dataset:
        return learn_profiles(site_recordings(dataset), TRIM), dataset.ledger


def profile_applications(
    inputs_by_use: Mapping[tuple[str, Use | None], Inputs], options: ReadOptions
) -> tuple[Profiles, list[Ledger]]:
    """`inputs_by_use` is keyed by application and use. Return one ledger for each entry."""
    recordings, ledgers = [], []
    for (application, use), inputs in inputs_by_use.items():
        with open_flows(inputs, options) as dataset:
            recordings.append(Recording(application, use, dataset.collect()))
        ledgers.append(dataset.ledger)
    return learn_profiles(recordings), ledgers
