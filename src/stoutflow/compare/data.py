"""Flows and tables in one form: labelled rows, with the test input's after the training input's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from stoutflow.compare.folds import Rows
from stoutflow.errors import InputError
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.calibrate import owners
from stoutflow.learn.classifiers import FLOW_FEATURES, listed
from stoutflow.learn.fitting import Part
from stoutflow.learn.labels import Labeller
from stoutflow.learn.named import MOST_CATEGORIES
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.read.options import Inputs, ReadOptions, list_input_names
from stoutflow.read.tables import SizeColumns, Table, TableOptions, load_table
from stoutflow.run.empty_columns import count_cells, require_sizes, warn_of_empty_columns
from stoutflow.run.labelled import read_labelled_flows
from stoutflow.run.train_table import is_table_request

BENIGN = "benign"  # the class of every row that is no attack


class Request(NamedTuple):
    inputs: Inputs
    test: Inputs | None
    choice: TableOptions
    labels: str | Path | None
    classes: Sequence[str]  # the attack classes to keep; none keeps all
    reading: ReadOptions
    seed: int  # of the sample that is taken of a large log

    @property
    def sources(self) -> list[Inputs]:
        return [self.inputs] if self.test is None else [self.inputs, self.test]


@dataclass(frozen=True)
class Dataset:
    rows: pl.DataFrame  # `class`, `malicious`, `host`, `time`, `test`, and `at`, their place
    features: pl.DataFrame  # row for row
    described: pl.DataFrame  # row for row: columns that rows can be counted by
    ledger: Ledger
    notes: list[str]
    sizes: SizeColumns | None = None  # of a table
    flows: Sequence[pl.DataFrame] = ()  # of each input, with the unlabelled
    others: Sequence[Sequence[pl.DataFrame]] = ()  # of each input, as in `Part`
    local: LocalNetworks | None = None
    # Of each input, until the users' pipelines have taken their columns.
    given: Sequence[Inputs] = ()
    tables: Sequence[Table] = ()

    def part(self, chosen: Rows) -> Part:
        """Some rows of one input. Its other flows stay as context, without their labels."""
        rows = self.rows[chosen]
        if not self.flows:
            return Part(self.features[chosen], rows["malicious"], rows["class"])
        flows, others = self.flows[rows["test"][0]], self.others[rows["test"][0]]
        places = flows.select(at=pl.int_range(pl.len(), dtype=pl.UInt32))
        truth = places.join(rows, on="at", how="left", maintain_order="left")
        return Part(flows.drop("label", "family"), truth["malicious"], truth["class"], others)


def names_of(inputs: Inputs) -> list[str]:
    return (
        ["INPUT"] if isinstance(inputs, pl.DataFrame) else list(map(str, list_input_names(inputs)))
    )


def read_dataset(request: Request) -> Dataset:
    for_flows = request.reading.get_flow_options()
    tables = [
        source
        for source in request.sources
        if is_table_request(source, request.choice, None, labels=request.labels, **for_flows)
    ]
    if tables and len(tables) < len(request.sources):
        raise InputError("one input is a table and the other flows: --test needs the same kind")
    data = _of_tables(request) if tables else _of_flows(request)
    if request.classes:
        data = _only(data, request.classes)
    for test, name in enumerate(["the input", "the test input"][: len(request.sources)]):
        malicious = data.rows.filter(test=bool(test))["malicious"]
        if not malicious.any():
            advice = ": name known incidents with --labels RULES" if data.flows else ""
            raise InputError(f"{name} has no attacks to compare on{advice}")
        if malicious.all():
            raise InputError(f"{name} has nothing benign, so false positives cannot be measured")
    return replace(data, given=request.sources)


def _of_tables(request: Request) -> Dataset:
    request.reading.progress("reading", 0, None)
    first = load_table(request.inputs, request.choice)
    # What leaks is judged on the training input alone.
    alike = replace(request.choice, drop=(), keep=(), only=first.features.columns)
    tables = [first, *(load_table(source, alike) for source in request.sources[1:])]
    features = pl.concat([first.features, *(_like(first, table) for table in tables[1:])])
    rows = pl.concat(
        pl.select(
            _class(pl.lit(table.malicious), pl.lit(table.classes)),
            malicious=table.malicious,
            host=pl.lit(table.hosts, pl.String),
            time=pl.lit(None if table.times is None else table.times.dt.epoch(), pl.Int64),
            test=pl.lit(table is not first),
        )
        for table in tables
    )
    notes = [
        *first.notes,
        *(f"Test input: {n}" for t in tables[1:] for n in t.ledger.list_label_notes()),
    ]
    if first.time_error and request.test is None:
        notes.append(f"Folds cannot be split by time: {first.time_error}.")
    ledger = _sum(table.ledger for table in tables)
    for test in tables[1:]:
        empty = (c.name for c in test.features if not c.count() and first.features[c.name].count())
        warn_of_empty_columns(list(empty), ledger)
    rows = rows.with_row_index("at")
    return Dataset(rows, features, features, ledger, notes, first.sizes, tables=tables)


def _like(training: Table, test: Table) -> pl.DataFrame:
    wanted, features = training.features.schema, test.features
    if missing := [name for name in wanted if name not in features]:
        raise InputError(f"the test input lacks columns of the training input: {listed(missing)}")
    unlike = [n for n in wanted if features[n].dtype != wanted[n] and features[n].count()]
    if unlike:
        raise InputError(f"only one of the inputs has text in the columns {listed(unlike)}")
    features = features.select(pl.col(name).cast(dtype) for name, dtype in wanted.items())
    encoding = Encoding.learn(training.features, features.columns, MOST_CATEGORIES)
    return encoding.respelt(features, test.ledger)


def _of_flows(request: Request) -> Dataset:
    reading, notes = request.reading, list[str]()
    inputs = [
        read_labelled_flows(
            source, reading, Labeller.read(request.labels, reading.tz), request.seed
        )
        for source in request.sources
    ]
    local = inputs[0].local
    if more := [net for net in inputs[-1].local.networks if net not in local.networks]:
        local = replace(local, networks=(*local.networks, *more))
    rows, features, described = [], [], []
    for test, data in enumerate(inputs):
        reading.progress("describing the flows", 0, None)
        flows, labelled = data.flows, data.flows["label"].is_not_null()
        require_sizes(count_cells(flows), data.ledger)
        malicious = pl.col("label") == "malicious"
        truth = flows.with_row_index("at").select(
            _class(malicious, pl.col("family")),
            "at",
            malicious=malicious,
            host=owners(flows, local),
            time="start",
            test=pl.lit(bool(test)),
        )
        rows.append(truth.filter(labelled))
        crowd = Part(flows, labelled, others=data.excluded_observations).crowd(local)
        features.append(
            add_derived_sizes(compute_flow_features(flows, crowd, FLOW_FEATURES)).filter(labelled)
        )
        described.append(flows.select("proto", "outcome", "service").filter(labelled))
        notes += [f"Test input: {note}" if test else note for note in data.notes]
    return Dataset(
        pl.concat(rows),
        pl.concat(features).select(FLOW_FEATURES),
        pl.concat(described),
        _sum(data.ledger for data in inputs),
        notes,
        flows=[data.flows for data in inputs],
        others=[data.excluded_observations for data in inputs],
        local=local,
    )


def _class(malicious: pl.Expr, name: pl.Expr) -> pl.Expr:
    attack = name.fill_null("malicious").replace(BENIGN, f"{BENIGN} (as an attack)")
    return pl.when(malicious).then(attack).otherwise(pl.lit(BENIGN)).alias("class")


def _only(data: Dataset, classes: Sequence[str]) -> Dataset:
    known = data.rows.filter("malicious")["class"].unique().sort().to_list()
    wanted = [BENIGN]
    for asked in classes:
        if not (same := [name for name in known if name.casefold() == asked.casefold()]):
            raise InputError(f"no attack class {asked!r}; the input has {listed(known) or 'none'}")
        wanted += same
    kept = data.rows["class"].is_in(wanted)
    rows, features, described = (f.filter(kept) for f in (data.rows, data.features, data.described))
    return replace(data, rows=rows, features=features, described=described)


def _sum(ledgers: Iterable[Ledger]) -> Ledger:
    total = Ledger()
    for ledger in ledgers:
        total.merge(ledger)
    return total
