"""Fitting the default detector."""

import math

import lightgbm
import numpy as np
import polars as pl
from numpy.typing import NDArray

from stoutflow.errors import InputError
from stoutflow.evade.implants import SIMULATED
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.registry import (
    CHANNEL_SIZES,
    IMMUTABLE,
    PERIODICITY,
    PRESENCE,
    SERVICE,
    SITE,
    SIZES,
)
from stoutflow.features.flow.sites import OBSCURITY
from stoutflow.learn.calibrate import (
    FOLDS,
    conversation_threshold,
    held_out_figures,
    held_out_folds,
)
from stoutflow.learn.examples import MALICIOUS_WEIGHT, for_calibration, implanted, training_examples
from stoutflow.learn.hardened import Hardened, Part
from stoutflow.learn.training import BOOSTING, Fitted, Job
from stoutflow.learn.trees import Floats, Trees
from stoutflow.threads import map_in_threads

_PRESENCE = (*IMMUTABLE, *PRESENCE)
_SHARP = (*_PRESENCE, *PERIODICITY, "port", *SERVICE, *CHANNEL_SIZES, *SIZES)
# Each part adds to `presence` something that an attacker can change.
PARTS = {
    "presence": _PRESENCE,
    "site": (*_PRESENCE, *SITE),  # only where the training logs have names
    "floor": (*_PRESENCE, *PERIODICITY),
    "service": (*_PRESENCE, *PERIODICITY, "port", *SERVICE),
    "sharp": _SHARP,
    # A slow implant has too few connections for a rhythm, but still ignores what its host does.
    "solitary": (*_SHARP, "solitary"),
}
# Decoys blind the solitary part, so the others may use this share of the false positives first.
_ROBUST_SHARE = 0.75
# The way in which a feature may count. It also makes the bounds of a proof tight.
_PRIORS = {
    **dict.fromkeys(["many_clients", "near_servers", "wide_servers", "port_crowd"], -1),
    **dict.fromkeys(["jitter", "off_beat", "bunching", "lull"], -1),
    **dict.fromkeys(["span", "silent", "targets", "silent_targets"], 1),
    **dict.fromkeys(["sent_repeats", "received_repeats", "solitary", *SITE], 1),
}
# A harmless poller that the training traffic lacks would cost a false positive for each of its
# flows, so a channel's odds are divided by a power of its connections, from 6 up to about 1,000.
# Once it is busy, the power is highest for the parts that have least to tell a poller by.
_BUSY, _BUSIER = 30, 2**0.5
_CUTS = [_BUSY * _BUSIER ** (step + 0.5) for step in range(-5, 10)]
_QUIET_POWER = 0.4
_BUSY_POWER = dict.fromkeys(PARTS, 0.5) | {"presence": 1.0, "floor": 1.0, "service": 0.75}
_SETTINGS = {
    **BOOSTING,
    "extra_trees": True,  # random cuts cannot memorise one incident's period or port
    "learning_rate": 0.15,
    "num_leaves": 8,
    "max_depth": 4,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.6,
    "lambda_l2": 50.0,
    "max_bin": 63,
}
_TREES = 200
_UNREAD = ("direction", "src_tos", "dst_tos", "service", "origin_id")  # not worth copying


def fit_hardened(job: Job) -> Fitted:
    rng, crowd, names = np.random.default_rng(job.seed), job.crowd(), PARTS["solitary"]
    parts = [name for name in PARTS if name != "site" or OBSCURITY in job.flows]
    folds = held_out_folds(job.flows, job.local, job.seed, benign_hosts=False)
    flows = job.flows.drop(_UNREAD).with_columns(fold=folds.fold)
    added = implanted(flows, crowd, rng)
    if added.is_empty() and not (flows["label"] == "malicious").any():
        raise InputError(
            "no flow is labelled malicious, and no benign one leaves the local networks,"
            " so there is nothing to implant channels into: check --local, or give --labels RULES"
        )
    flows = pl.concat([flows, added])
    examples = add_derived_sizes(training_examples(flows, crowd, names, rng))
    rows = add_derived_sizes(for_calibration(flows, crowd, names)).sort("fold", maintain_order=True)
    count = added.filter(label="malicious")["src_ip"].n_unique()
    del flows, added

    def fitted(left_out: int) -> Hardened:
        chosen = examples.filter(pl.col("fold") != left_out)
        return Hardened.model_validate({name: _part(name, chosen, job.seed) for name in parts})

    *without, whole = map_in_threads(fitted, range(FOLDS + 1))
    held = [(detector, rows.filter(fold=fold)) for fold, detector in enumerate(without)]
    scores = np.hstack([detector.margins(part) for detector, part in held])
    robust, solitary = scores[:-1].max(axis=0), scores[-1]
    benign = (rows["label"] == "benign").to_numpy()
    pairs = rows.select("src_ip", "dst_ip").filter(benign)
    first, last = _thresholds(pairs, robust[benign], solitary[benign], job.fpr)
    thresholds = dict.fromkeys(parts, first) | {"solitary": last}
    proven = np.zeros(rows.height, bool)
    proven[~benign] = np.hstack([_proven(_at(thresholds, one), part) for one, part in held])
    figures = held_out_figures(rows, (robust > first) | (solitary > last), folds.method, proven)
    simulated = f"{count:,} synthetic infections: {SIMULATED}" if count else ""
    return Fitted(_at(thresholds, whole), thresholds, figures, simulated)


def _thresholds(
    pairs: pl.DataFrame, robust: Floats, solitary: Floats, fpr: float
) -> tuple[float, float]:
    """From benign flows' scores. False positives are too few to give each part its own."""
    # Below the odds that training starts from, the evidence speaks for a flow, not against it.
    least = math.log(MALICIOUS_WEIGHT)
    first = max(conversation_threshold(pairs, robust, _ROBUST_SHARE * fpr), least)
    either = np.where(robust > first, solitary.max(), solitary)
    return first, max(conversation_threshold(pairs, either, fpr), least)


def _proven(detector: Hardened, rows: pl.DataFrame) -> NDArray[np.bool_]:
    """For the malicious rows."""
    rows = rows.filter(label="malicious")
    return detector.proven(rows, detector.margins(rows), "padding")


def _at(thresholds: dict[str, float], detector: Hardened) -> Hardened:
    parts = {
        name: getattr(detector, name).model_copy(update={"threshold": threshold})
        for name, threshold in thresholds.items()
    }
    return detector.model_copy(update=parts)


def _part(name: str, examples: pl.DataFrame, seed: int) -> Part:
    names = PARTS[name]
    data = lightgbm.Dataset(
        examples.select(pl.col(names).cast(pl.Float64)).to_numpy(order="c"),
        label=(examples["label"] == "malicious").to_numpy(),
        weight=examples["weight"].to_numpy(),
    )
    directions = [_PRIORS.get(feature, 0) for feature in names]
    settings = _SETTINGS | {"monotone_constraints": directions, "seed": seed}
    trees = Trees.from_lightgbm(lightgbm.train(settings, data, _TREES))
    powers = {cut: _BUSY_POWER[name] if cut > _BUSY else _QUIET_POWER for cut in _CUTS}
    steps = {cut: -power * math.log(_BUSIER) for cut, power in powers.items()}
    trees = trees.with_steps(names.index("connections"), steps)
    return Part(features=names, trees=trees, threshold=0.0)
