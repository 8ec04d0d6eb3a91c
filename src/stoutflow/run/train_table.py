"""Training on a benchmark table."""

from functools import partial

from stoutflow.errors import InputError
from stoutflow.learn.card import Card
from stoutflow.learn.catalogue import WARY
from stoutflow.learn.classifiers import TableClassifier, truth_of
from stoutflow.learn.modelfile import Model
from stoutflow.learn.recipes import CLASSIFIERS, NO_PROOF, recipe_named
from stoutflow.read.options import Inputs
from stoutflow.read.tables import Table, TableOptions, is_table
from stoutflow.run.train_card import count_classes, get_provenance
lazy from stoutflow.learn import named


def is_table_request(
    inputs: Inputs, table_options: TableOptions, recipe: str | None, **flow_options: object
) -> bool:
    """Return whether to read a table, not flows. Refuse an incompatible recipe or option.

    A known table with addresses and times is read as flows if the request is for flows alone.
    """
    if recipe:
        recipe_named(recipe)
    is_flow_recipe = recipe is not None and recipe not in CLASSIFIERS
    needs_flows = is_flow_recipe or flow_options.get("apps") or flow_options.get("labels")
    if table_options.label is None and (needs_flows or not is_table(inputs)):
        if option_names := table_options.list_table_only_options():
            raise InputError(
                f"{', '.join(option_names)}: for tables only, and without --label this input"
                " is read as"
                " flows"
            )
        return False
    if is_flow_recipe:
        raise InputError(f"--recipe {recipe} needs flows, but --label is for tables")
    refuse_flow_options(**flow_options)
    return True


def refuse_flow_options(**options: object) -> None:
    if option_names := [f"--{name}" for name in options if options[name]]:
        raise InputError(
            f"{', '.join(option_names)}: for flows only, and this input is read as a table"
        )


def train_table(
    table: Table, table_options: TableOptions, fpr: float, recipe: str | None, seed: int
) -> Model:
    entry = CLASSIFIERS[recipe or WARY.name]
    examples = named.Examples(table.features, truth_of(table.malicious, table.classes))
    benign, families = count_classes(examples.truth, entry.benign_only, fpr, "row")
    fit, folds = partial(named.fit_entry, entry, seed=seed), named.row_folds(examples, seed)
    trained, threshold, held_out = named.calibrated(
        fit, entry, examples, folds, fpr, seed, named.MOST_ROWS
    )
    named.check_can_flag(entry.name, threshold, fpr)
    learnt = [] if entry.benign_only else list(families)
    detector = TableClassifier(
        **trained.as_data(),
        threshold=threshold,
        label=table_options.label,
        family=table_options.family,
        learnt=learnt,
    )
    card = Card(
        **get_provenance(table.ledger),
        recipe=entry.name,
        seed=seed,
        local_networks=[],
        period="",
        benign=benign,
        malicious=families,
        fpr=fpr,
        thresholds={"score": threshold},
        threat_model=NO_PROOF,
        held_out=held_out,
        features=detector.reads,
        labels=tuple(table.notes) or ("none: every row is benign",),
        empty=tuple(column.name for column in table.features if not column.count()),
    )
    return Model(card=card, detector=detector)
