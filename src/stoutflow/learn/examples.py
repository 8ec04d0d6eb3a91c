"""What the default detector learns from: recorded, implanted and disguised flows, weighted."""

from collections.abc import Collection
from functools import partial

import numpy as np
import polars as pl

from stoutflow.evade import timing
from stoutflow.evade.implants import BENIGN_TRANSPORT, controls, implants, outbound_of
from stoutflow.evade.padding import pad_at_random
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.schema import LABEL
from stoutflow.learn.calibrate import FOLDS, SIMULATED_FAMILY

_MOST_IMPLANTS, _FEWEST_IMPLANTS = 900, 90
_BENIGN_FLOWS_AN_IMPLANT = 50
_IMPLANTS_SHOWN = 150
_DESCRIBED_AT_ONCE = 250_000  # flows; describing takes several times the memory of its result
_BENIGN_EXAMPLES, _MALICIOUS_EXAMPLES = 14_000, 7_000  # in each copy, at most
_FEWEST_EXAMPLES = 3_000
MALICIOUS_WEIGHT = 0.1  # beside the benign examples' 1
_CONTROL_WEIGHT = 0.3
_CONTROL_FLOWS = 20_000
_BUSIEST_HOST = 0.6  # the share of its time that an implant's host spends on other flows, at most
# Both classes go through each of these, in the same shares, so that its traces say nothing.
_COPIES: tuple[tuple[timing.Attack | None, float], ...] = (
    (None, 1.0),
    (timing.jitter, 0.5),
    (partial(timing.slow_down, keep=0.25), 0.8),
    (pad_at_random, 0.3),
    (timing.change_port, 0.2),
)
_KEPT = ("label", "family", "^fold$", "src_ip", "dst_ip", "dst_port")
_MALICIOUS = pl.col("label").eq_missing("malicious")
_IMPLANTED = _MALICIOUS & pl.col("family").eq_missing(SIMULATED_FAMILY)
# The few benign channels that last are the ones to tell implants from, so more of them are drawn.
_LASTING = (pl.col("span") > 600) & (pl.col("connections") > 3) & (pl.col("to_local") == 0)
_LEAST_WEIGHT = pl.when(_LASTING & (pl.col("many_clients") == 0)).then(0.25).otherwise(3.0)
_CHANNEL = ("src_ip", "dst_ip")


def described(
    flows: pl.DataFrame, crowd: NetworkPrevalence, names: Collection[str]
) -> pl.DataFrame:
    """The labelled flows' features, beside their labels, a group of clients at a time."""
    groups = flows.height // _DESCRIBED_AT_ONCE + 1
    group = flows["src_ip"].hash() % groups
    parts = (flows.filter(group == number) for number in group.unique().sort())
    tables = (
        compute_flow_features(part, crowd, names).hstack(part.select(_KEPT)) for part in parts
    )
    rows = pl.concat(table.drop_nulls("label") for table in tables)
    # Simulated hosts have addresses of no network, but stand for local ones.
    local = pl.when(pl.col("family") == SIMULATED_FAMILY).then(1).otherwise("from_local")
    rows = rows.with_columns(from_local=local)
    if "solitary" not in rows:
        return rows
    # An implant has its host to itself. On a real host, some connections meet others by chance.
    busy = _BUSIEST_HOST * (pl.col("src_ip").hash() % 1000 / 1000) ** 2
    return rows.with_columns(pl.col("solitary") * (1 - busy * _IMPLANTED).cast(pl.Float32))


def for_calibration(
    flows: pl.DataFrame, crowd: NetworkPrevalence, names: Collection[str]
) -> pl.DataFrame:
    """All recorded flows, and enough of the implants to say how many are found."""
    simulated = pl.col("family").eq_missing(SIMULATED_FAMILY)
    shown = flows.filter(_IMPLANTED)["src_ip"].unique(maintain_order=True).head(_IMPLANTS_SHOWN)
    return described(
        flows.filter(~simulated | pl.col("src_ip").is_in(shown.implode())), crowd, names
    )


def implanted(
    flows: pl.DataFrame, crowd: NetworkPrevalence, rng: np.random.Generator
) -> pl.DataFrame:
    """Simulated infections and harmless controls, made of the benign flows that go outside."""
    outbound = outbound_of(flows, crowd.local)
    if outbound.is_empty():
        return flows.clear()
    benign = flows.select(BENIGN_TRANSPORT.sum()).item()
    count = int(np.clip(benign // _BENIGN_FLOWS_AN_IMPLANT, _FEWEST_IMPLANTS, _MOST_IMPLANTS))
    infections = implants(outbound, count, 3 * crowd.pane, rng).with_columns(
        label=pl.lit("malicious", LABEL),
        family=pl.lit(SIMULATED_FAMILY),
        fold=pl.col("implant") % FOLDS,
    )
    harmless = outbound.filter(
        timing.some_channels(outbound, _CONTROL_FLOWS / outbound.height, rng)
    )
    # As one host's, they look like a proxy's traffic, which lasts without being any one program's.
    together = harmless.with_columns(src_ip=pl.lit("all"))
    harmless = controls(pl.concat([harmless, together]), rng).with_columns(
        family=pl.lit(SIMULATED_FAMILY)
    )
    return pl.concat([infections.drop("implant"), harmless])


def training_examples(
    flows: pl.DataFrame, crowd: NetworkPrevalence, names: Collection[str], rng: np.random.Generator
) -> pl.DataFrame:
    """Described flows, thinned and weighted, as recorded and as an evader would send them.

    A copy keeps its original's fold.
    """
    size = min(1, max(flows["family"].null_count(), _FEWEST_EXAMPLES) / _BENIGN_EXAMPLES)

    def copy(attack: timing.Attack | None, share: float) -> pl.DataFrame:
        changed = flows
        if attack:
            # Implants are most of the flows, so a copy describes only as many as it will draw on.
            changed = flows.filter(~_IMPLANTED | timing.some_channels(flows, share, rng))
            # Whole channels change, and a few stay, to show which port is the commonest.
            changed = attack(changed, timing.some_channels(changed, 0.9, rng), rng)
        rows, amount = described(changed, crowd, names), size * share
        benign = _sampled(
            rows, ~_MALICIOUS, _benign_weight(), amount * _BENIGN_EXAMPLES, rng, _LEAST_WEIGHT
        )
        malicious = _sampled(
            rows, _MALICIOUS, _malicious_weight(), amount * _MALICIOUS_EXAMPLES, rng
        )
        scale = MALICIOUS_WEIGHT * _BENIGN_EXAMPLES / _MALICIOUS_EXAMPLES
        return pl.concat([benign, malicious.with_columns(pl.col("weight") * scale)])

    return pl.concat(copy(attack, share) for attack, share in _COPIES)


def _benign_weight() -> pl.Expr:
    """A busy channel costs more false positives, but must not drown the rest."""
    weight = pl.len().over(_CHANNEL) ** -0.3 * pl.len().over("src_ip") ** -0.15
    return weight * pl.when(pl.col("family").is_null()).then(1).otherwise(_CONTROL_WEIGHT)


def _malicious_weight() -> pl.Expr:
    """Real families weigh the same, and together as much as the simulated one; so do a family's
    hosts. A host's bulk traffic, such as spam, must not drown its few flows to a command server."""
    host, simulated = ("family", "src_ip"), pl.col("family") == SIMULATED_FAMILY
    on_port = pl.len().over(*host, "dst_port") ** -0.5
    ports = pl.col("dst_port").n_unique().over(host)
    families = pl.col("family").n_unique().over(simulated)
    mean = pl.len().over(host) / ports
    return on_port / (mean**0.5 * ports * pl.col("src_ip").n_unique().over("family") * families)


def _sampled(
    rows: pl.DataFrame,
    among: pl.Expr,
    weight: pl.Expr,
    total: float,
    rng: np.random.Generator,
    least: pl.Expr | float = 1.0,
) -> pl.DataFrame:
    """Weights sum to about `total`. Rows under `least` are kept by chance, and weigh that."""
    # Only the columns that decide are filtered, so that the features are not copied.
    drawn = rows.select(*_KEPT, least=least).with_row_index().filter(among)
    drawn = drawn.with_columns(weight=weight)
    drawn = drawn.with_columns(pl.col("weight") * total / pl.sum("weight"))
    drawn = drawn.filter(pl.col("weight") > pl.col("least") * pl.lit(rng.random(drawn.height)))
    return rows[drawn["index"]].hstack(drawn.select(pl.col("weight").clip("least")))
