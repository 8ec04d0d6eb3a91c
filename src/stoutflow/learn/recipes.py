"""The named ways to make a detector."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stoutflow.errors import InputError
from stoutflow.learn.catalogue import CATALOGUE, WARY, Entry
from stoutflow.learn.training import Fitted, Job
lazy from stoutflow.learn.appcon.ensemble import fit_appcon
lazy from stoutflow.learn.asnm_fit import fit_asnm
lazy from stoutflow.learn.hardened_fit import fit_hardened
lazy from stoutflow.learn.named import fit_flows
lazy from stoutflow.learn.pcc_fit import fit_pcc


class Recipe(NamedTuple):
    fit: Callable[[Job], Fitted]  # imports its learner when called
    threat_model: str
    reads_packets: bool = False  # then its flows are TCP connections only
    benign_only: bool = False  # benign flows alone are enough for it


def _hardened(job: Job) -> Fitted:
    return fit_hardened(job)


def _appcon(learner: str, job: Job) -> Fitted:
    return fit_appcon(job, learner)


def _asnm(obfuscated: bool, job: Job) -> Fitted:
    return fit_asnm(job, obfuscated)


def _classifier(entry: Entry, job: Job) -> Fitted:
    return fit_flows(entry, job)


def _pcc(job: Job) -> Fitted:
    return fit_pcc(job)


CLASSIFIERS = {WARY.name: WARY, **CATALOGUE}  # these take tables as well as flows
NO_PROOF = "Nothing is proven: `audit` measures what evasion it survives."
RECIPES = {
    "hardened": Recipe(
        _hardened,
        "A flow stays flagged under each attack in its `proven_against`, taken one at a time:"
        " padding, decoys, port, delay and outbreak. Other evasion is only measured.",
        benign_only=True,
    ),
    **{
        f"appcon-{learner}": Recipe(partial(_appcon, learner), NO_PROOF)
        for learner in ("rf", "mlp", "dt", "adaboost", "wide-deep")
    },
    "asnm": Recipe(partial(_asnm, True), NO_PROOF, reads_packets=True),
    "asnm-plain": Recipe(partial(_asnm, False), NO_PROOF, reads_packets=True),
    **{
        name: Recipe(partial(_classifier, entry), NO_PROOF)
        for name, entry in CLASSIFIERS.items()
        if entry.savable
    },
    "pcc": Recipe(_pcc, NO_PROOF, benign_only=True),
}


def recipe_named(name: str) -> Recipe:
    """A recipe that `train` can save."""
    if name in RECIPES:
        return RECIPES[name]
    if name in CLASSIFIERS:
        raise InputError(
            f"{name} cannot be saved as data, because it keeps its training rows: `compare`"
            " measures it, but `train` needs another recipe"
        )
    raise InputError(f"no recipe {name!r}; use one of {', '.join(RECIPES)}")


def classifier_named(name: str) -> Entry:
    if name not in CLASSIFIERS:
        recipe_named(name)
        raise InputError(f"{name} needs flows, and cannot learn from a table's own columns")
    return CLASSIFIERS[name]
