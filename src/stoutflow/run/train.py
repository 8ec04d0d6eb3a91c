"""`train`: from inputs, labelled or not, to a model with its card."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset, open_flows
from stoutflow.flows.direction import IS_TCP
from stoutflow.flows.ledger import Ledger
from stoutflow.formatting import format_count
from stoutflow.learn.card import Card
from stoutflow.learn.labels import Labeller, LabelRule
from stoutflow.learn.modelfile import Model
from stoutflow.learn.openmp import check_lightgbm
from stoutflow.learn.recipes import recipe_named
from stoutflow.learn.training import Job
from stoutflow.read.options import Inputs, ReadOptions
from stoutflow.read.tables import TableOptions, load_table
from stoutflow.run.captures import open_packet_inputs
from stoutflow.run.empty_columns import count_cells, list_empty_columns, require_sizes
from stoutflow.run.labelled import collect_all_flows, sample_flows
from stoutflow.run.train_card import count_classes, get_provenance
from stoutflow.run.train_table import is_table_request, train_table
from stoutflow.signals.core.finding import HIGH
lazy from stoutflow.features.asnm.recording import resolve_capture_files
lazy from stoutflow.learn.appcon.profiles import load_profiles
lazy from stoutflow.run.scanner import Scanner, ScanOptions

_UNLABELLED_WARNING = (
    "No flow was labelled malicious, so an infection that was already present may have been"
    " learned as normal."
)
_EXCESS_FPR_WARNING = (
    "The false positives beyond the rate asked belong to a few busy conversations or one host,"
    " which may not set the threshold. Score the training logs to see which."
)


@dataclass(frozen=True)
class TrainOptions:
    read_options: ReadOptions
    labels: str | Path | None = None  # rules, for flows
    table_options: TableOptions = field(default_factory=TableOptions)
    fpr: float = 0.001
    recipe: str | None = None
    apps: str | Path | None = None
    seed: int = 0


def train(
    inputs: Inputs, options: TrainOptions, log: Callable[[str], None] = lambda line: None
) -> tuple[Model, Ledger, list[str]]:
    """Return the model, the ledger of the input, and notes on the labels."""
    read_options, table_options, apps = options.read_options, options.table_options, options.apps
    flow_options = {"labels": options.labels, "apps": apps, **read_options.get_flow_options()}
    if is_table_request(inputs, table_options, options.recipe, **flow_options):
        check_lightgbm([options.recipe])
        table = load_table(inputs, table_options)
        read_options.progress("training", 0, None)
        model = train_table(table, table_options, options.fpr, options.recipe, options.seed)
        table.ledger.warnings += table.content_leak_notes
        return (
            model,
            table.ledger,
            [note for note in table.notes if note not in table.content_leak_notes],
        )
    labeller = Labeller.read(options.labels, read_options.tz)
    profiles = Path(apps) if apps else None
    name = _choose_recipe(options.recipe, profiles)
    # Benign-only recipes exclude suspects with `scan`, and the default one has site features.
    read_options = replace(read_options, names=recipe_named(name).benign_only)
    with (
        open_packet_inputs(inputs, recipe_named(name).reads_packets) as readable_inputs,
        open_flows(readable_inputs, read_options) as dataset,
    ):
        try:
            model = _fit_flow_model(dataset, labeller, name, options.fpr, profiles, options.seed)
        except InputError:
            # A rule that matched nothing is the likeliest cause of the error.
            for note in list(labeller.notes())[: len(labeller.rules)]:
                log(note)
            raise
    return model, dataset.ledger, [*dataset.ledger.list_label_notes(), *labeller.notes()]


def _choose_recipe(recipe: str | None, apps: Path | None) -> str:
    """Validate the recipe and the profiles before any flow is read."""
    name = recipe or ("appcon-rf" if apps else "hardened")
    recipe_named(name)
    check_lightgbm([name])
    if apps:
        if not name.startswith("appcon"):
            raise InputError(f"--apps goes with the appcon recipes, not with {name}")
        load_profiles(apps)
    return name


def _fit_flow_model(
    dataset: FlowDataset, labeller: Labeller, name: str, fpr: float, apps: Path | None, seed: int
) -> Model:
    recipe = recipe_named(name)
    flows, excluded_observations, warnings = (
        collect_all_flows(dataset, labeller)
        if recipe.reads_packets
        else sample_flows(dataset, labeller, seed)
    )
    require_sizes(cells := count_cells(flows), dataset.ledger)
    captures, labels = [], [*labeller.sources(), *dataset.ledger.list_label_notes()]
    if recipe.benign_only and not labeller.malicious:
        flows, suspect_count = unlabel_suspect_flows(flows, dataset, labeller.rules)
        labels.append(
            f"{format_count(suspect_count, 'flow')} left out, because `scan` rates them high"
        )
        warnings = [*warnings, _UNLABELLED_WARNING]
    if recipe.reads_packets:
        captures, flows = (
            resolve_capture_files(dataset.inputs),
            _select_tcp_flows(flows, dataset.ledger),
        )
    benign, families = count_classes(flows, recipe.benign_only, fpr, "flow")
    dataset.progress("training", 0, None)
    fitted = recipe.fit(Job(flows, dataset.local, fpr, seed, apps, captures, excluded_observations))
    if fitted.held_out.false_positive_rate > 1.5 * fpr:
        warnings = [*warnings, _EXCESS_FPR_WARNING]
    period = dataset.period
    card = Card(
        **get_provenance(dataset.ledger),
        recipe=name,
        seed=seed,
        local_networks=list(dataset.local.names()),
        period=f"{period.clock(period.start)} to {period.clock(period.end)}",
        benign=benign,
        malicious=families,
        fpr=fpr,
        thresholds=fitted.thresholds,
        threat_model=recipe.threat_model,
        held_out=fitted.held_out,
        features=fitted.detector.reads,
        labels=tuple(labels),
        rules=tuple(rule.text for rule in labeller.rules),
        profiles=tuple(fitted.profiles),
        simulated=fitted.simulated,
        empty=list_empty_columns(cells),
        cautions=(*warnings, *fitted.cautions),
    )
    return Model.model_validate({"card": card, "detector": fitted.detector})


def _select_tcp_flows(flows: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    tcp = flows.filter(IS_TCP)
    if tcp["label"].drop_nulls().n_unique() < flows["label"].drop_nulls().n_unique():
        raise InputError("the ASNM recipes need TCP connections of both classes")
    if excluded_count := flows.height - tcp.height:
        ledger.warn(
            f"{format_count(excluded_count, 'flow')} left out: the ASNM recipes learn from TCP only"
        )
    return tcp


def unlabel_suspect_flows(
    flows: pl.DataFrame, dataset: FlowDataset, rules: Sequence[LabelRule]
) -> tuple[pl.DataFrame, int]:
    """Remove the labels of flows in `scan`'s high findings, and count those flows.

    An existing infection is then not learned as normal. A benign rule overrides the scan.
    """
    report = Scanner.load(ScanOptions()).scan(dataset)
    pairs = [
        f"{address} {peer}"
        for host in report.hosts
        for finding in host.evidence
        if finding.score >= HIGH
        for address in finding.selector.aliases.get(host.ip, (host.ip,))
        for peer in finding.peers
    ]
    predicate = pl.format("{} {}", "src_ip", "dst_ip").is_in(pairs) & pl.col("label").is_not_null()
    is_suspect = flows.select(predicate).to_series()
    for rule in rules:
        if rule.verdict == "benign":
            is_suspect &= ~rule.matches(flows)
    return flows.with_columns(label=pl.when(~is_suspect).then("label")), int(is_suspect.sum())
