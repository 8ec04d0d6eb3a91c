"""The audit of a labelled flow table: padding replayed on the flows, and the measured attacks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from stoutflow.audit.core import audit_features
from stoutflow.audit.recall import BENIGN, MALICIOUS, measure
from stoutflow.audit.result import AuditReport, Recall
from stoutflow.audit.search import Mask
from stoutflow.audit.target import Target
from stoutflow.evade import timing
from stoutflow.evade.implants import SIMULATED, implants, outbound_of
from stoutflow.evade.padding import Amounts, pad_at_random, padded_flows
from stoutflow.evade.threat import ADDED, Budget
from stoutflow.features.flow.registry import MAX_DELAY_SECONDS
from stoutflow.features.flow.sites import OBSCURITY
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import LABEL
from stoutflow.progress import Progress

# These change the traffic itself: all context is worked out anew.
# FIGURES gives these settings in words.
ATTACKS: dict[str, timing.Attack] = {
    "decoys": timing.add_decoys,
    "new_port": timing.change_port,
    "jittered": partial(timing.jitter, seconds=MAX_DELAY_SECONDS),
    "outbreak": timing.spread_to_hosts,
    "slowed": partial(timing.slow_down, keep=0.25),
    "covered": timing.cover_traffic,
    "new_server": partial(timing.change_server, servers=8),
    "split": partial(timing.split_flows, pieces=4),
}
# An attacker can move a server of their own, but not a victim on the local network.
_OUTSIDE_ONLY = ("new_port", "new_server")
_MOST_TRANSFORMED = 100_000  # benign flows


def audit_flows(
    target: Target,
    flows: pl.DataFrame,
    local: LocalNetworks,
    budget: Budget,
    seed: int,
    progress: Progress,
    others: Sequence[pl.DataFrame] = (),
) -> AuditReport:
    crowd = target.crowd(flows, local, others)

    def replay(rows: pl.Series, added: pl.DataFrame) -> Mask:
        # Padding leaves the crowd as it is, so only these clients need describing again.
        touched = flows["src_ip"].is_in(flows["src_ip"].gather(rows).implode())
        features = target.describe(_with_padding(flows, rows, added).filter(touched), crowd)
        return target.flags(features[touched.cum_sum().gather(rows) - 1]).to_numpy()

    report = audit_features(
        target,
        target.describe(flows, crowd),
        flows,
        budget,
        seed,
        replay=replay,
        name_rows=lambda rows: _named(flows[rows]),
        progress=progress,
    )
    if not report.families:
        return report

    def attacked(attack: timing.Attack, chosen: pl.Series, judged: pl.Series) -> Recall:
        # Benign flows must not be given the malware's own port or servers as the commonest.
        given = flows.with_columns(chosen=chosen, judged=judged).filter(judged | ~malicious)
        changed = attack(given.drop("chosen"), given["chosen"], np.random.default_rng(seed))
        rows = changed.filter(pl.col("judged").any().over("src_ip"))
        if rows.is_empty():
            return Recall(None, None, {}, None)
        features = target.describe(rows, target.crowd(changed, local, others))
        return measure(rows.filter("judged"), target.flags(features.filter(rows["judged"])))

    malicious, benign = flows.select(m=MALICIOUS, b=BENIGN).fill_null(False)
    # At most half, since decoys, cover and the commonest port are taken from the flows that stay.
    share = min(0.5, _MOST_TRANSFORMED / max(report.benign, 1))
    benign &= timing.some_channels(flows, share, np.random.default_rng(seed))
    outward, everything = ~local.holds(flows["dst_ip"]), flows["label"].is_not_null()
    recalls = dict(report.recalls)
    padding = attacked(pad_at_random, benign, benign).fpr
    recalls["padded"] = replace(recalls["padded"], fpr_transformed=padding)
    for done, (name, attack) in enumerate(ATTACKS.items(), start=1):
        movable = outward if name in _OUTSIDE_ONLY else everything
        recalls[name] = replace(
            attacked(attack, malicious & movable, everything),
            fpr_transformed=attacked(attack, benign & movable, benign).fpr,
        )
        progress("attacking", done, len(ATTACKS))
    return replace(report, recalls=recalls, measured=tuple(ATTACKS))


def evading_flows(flows: pl.DataFrame, report: AuditReport) -> pl.DataFrame:
    """The audited flows with the evasions applied, to train on.

    All hosts stay, because without them every server would look rare. Flows of unknown label go,
    because training would take them for benign.
    """
    evaded = report.verdicts.filter(verdict="evaded")
    return (
        _with_padding(flows, evaded["row"], evaded)
        .drop_nulls("label")
        .drop(OBSCURITY, strict=False)
    )


def _with_padding(flows: pl.DataFrame, rows: pl.Series, added: pl.DataFrame) -> pl.DataFrame:
    amounts = (pl.zeros(flows.height, eager=True).scatter(rows, added[name]) for name in ADDED)
    return padded_flows(flows, Amounts(*amounts))


def _named(flows: pl.DataFrame) -> list[str]:
    start = pl.col("start").dt.strftime("%Y-%m-%dT%H:%M:%S%.3fZ")
    port = pl.col("dst_port").cast(pl.String).fill_null("-")
    text = pl.format("{} {} > {} {}/{}", start, "src_ip", "dst_ip", "proto", port)
    return flows.select(text).to_series().to_list()


_IMPLANTS = 24
NOTE = (
    f"No flow is labelled malicious, so {_IMPLANTS} synthetic infections were planted on the local"
    f" hosts: {SIMULATED}. False positives are those of the real flows. Recall says nothing of real"
    " malware, and flatters the default recipe, which learns from the same simulator."
)


def infections(flows: pl.DataFrame, local: LocalNetworks, pane: int, seed: int) -> pl.DataFrame:
    """Flows to add, each infection a family of its own. None if no benign flow goes outside."""
    outbound, rng = outbound_of(flows, local), np.random.default_rng(seed)
    if outbound.is_empty():
        return outbound
    hosts = outbound["src_ip"].unique().sort()
    hosts = hosts.gather(np.resize(rng.permutation(len(hosts)), _IMPLANTS))
    added = implants(outbound, _IMPLANTS, 3 * pane, rng)
    return added.with_columns(
        src_ip=hosts.gather(added["implant"]),
        label=pl.lit("malicious", LABEL),
        family="synthetic " + (pl.col("implant") + 1).cast(pl.String).str.zfill(2),
    ).drop("implant")
