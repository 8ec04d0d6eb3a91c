"""The verifier and the search, against trying every padding."""

from itertools import product

import lightgbm
import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import RandomForestClassifier

from stoutflow.audit.search import examine
from stoutflow.audit.verification import verify
from stoutflow.errors import InputError
from stoutflow.evade.threat import ADDED, DEFAULT_BUDGET, STEPS, Budget, pad
from stoutflow.features.flow.basic import DERIVED_SIZES, RAW_SIZES, add_derived_sizes
from stoutflow.learn.detector import TreePart
from stoutflow.learn.trees import Trees

OWN = (*RAW_SIZES, *DERIVED_SIZES, "port")
WITH_SIBLINGS = (*OWN, "usual_sent", "usual_received", "same_size")
SMALL = Budget(0, 4, 3)


def flows(count, seed):
    random = np.random.default_rng(seed)
    names = (*RAW_SIZES, "port", "usual_sent", "usual_received")
    table = pl.DataFrame({name: random.integers(0, 12, count).astype(float) for name in names})
    return table.with_columns(same_size=random.integers(0, 5, count) / 4)


def one_flow(**values):
    return pl.DataFrame(
        {name: [float(v)] for name, v in (dict.fromkeys(RAW_SIZES, 1) | values).items()}
    )


def fitted(library, names, seed):
    """A part, and the library's own verdicts."""

    def matrix(rows):
        return add_derived_sizes(rows).select(names).to_numpy()

    rows = flows(400, seed)
    noise = np.random.default_rng(seed + 100).normal(0, 3, 400)
    label = (rows["port"] + rows["usual_sent"] % 4 - rows["sent"] / 2).to_numpy() + noise > 3
    if library == "lightgbm":
        settings = {"objective": "binary", "num_leaves": 8, "min_data_in_leaf": 5, "verbose": -1}
        booster = lightgbm.train(
            settings | {"num_threads": 1}, lightgbm.Dataset(matrix(rows), label), 12
        )
        part = TreePart(Trees.from_lightgbm(booster), names, 0.3)
        return part, lambda rows: booster.predict(matrix(rows), raw_score=True, num_threads=1) > 0.3
    # Eight full trees vote in eighths, so that many scores tie with the threshold.
    forest = RandomForestClassifier(8, random_state=seed).fit(matrix(rows), label)
    trees = Trees.from_sklearn(forest.estimators_, [t.tree_.value[:, 0, 1] / 8 for t in forest])
    return TreePart(trees, names, 0.5), lambda rows: forest.predict(matrix(rows))


def stump(name, cut, below, above, single=False):
    trees = Trees(
        width=1,
        single=single,
        roots=[0],
        feature=[0, -1, -1],
        threshold=[cut, 0, 0],
        left=[1, -1, -1],
        right=[2, -1, -1],
        value=[0, below, above],
    )
    return TreePart(trees, (name,), 0.0)


def flags_of(*parts):
    return lambda rows: np.any(
        [
            p.trees.score(add_derived_sizes(rows).select(p.features).to_numpy()) > p.threshold
            for p in parts
        ],
        axis=0,
    )


def brute_force(flags, rows, budget, seconds=(0.0,)):
    """The least cost that evades on a grid, or infinity."""
    sizes = range(budget.bytes + 1)
    grid = np.array(list(product(seconds, sizes, sizes, range(budget.packets + 1))), float)
    cost = (grid / np.maximum(budget.amounts, 1e-9)).max(axis=1)
    every = rows[np.arange(len(rows)).repeat(len(grid))]
    added = pl.DataFrame(np.tile(grid, (len(rows), 1)), schema=ADDED, orient="row")
    possible = ((every["received"] > 0) | (added["add_received"] == 0)).to_numpy()
    evades = (possible & ~flags(pad(every, added))).reshape(len(rows), -1)
    return np.where(evades, cost, np.inf).min(axis=1)


def check_examples(found, flags, rows, budget):
    evaded = found["verdict"] == "evaded"
    added = found.filter(evaded).select(ADDED)
    assert not flags(pad(rows.filter(evaded), added)).any()
    assert ((added.to_numpy() >= 0) & (added.to_numpy() <= budget.amounts)).all()
    assert (added.to_numpy()[:, 1:] % 1 == 0).all()
    assert (found.filter(evaded & (rows["received"] == 0))["add_received"] == 0).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("libraries", [["lightgbm"], ["sklearn"], ["lightgbm", "sklearn"]])
def test_verdicts_and_costs_are_those_of_brute_force(libraries, seed):
    parts, judges = zip(*(fitted(name, OWN, seed) for name in libraries), strict=True)
    rows = flows(200, seed + 10)
    least = brute_force(lambda rows: np.any([j(rows) for j in judges], axis=0), rows, SMALL)
    found = verify(parts, rows, SMALL)
    expected = np.select([least == 0, least == np.inf], ["missed", "proven"], "evaded")
    assert set(expected) == {"missed", "proven", "evaded"}
    assert found["verdict"].to_list() == expected.tolist()
    assert (found["cost"].fill_null(np.inf).to_numpy() == least).all()
    assert np.allclose(found["proven_cost"].fill_null(0), least.clip(0, 1))


@pytest.mark.parametrize("limit", [1, 5, 2000])
@pytest.mark.parametrize("library", ["lightgbm", "sklearn"])
def test_proofs_hold_for_any_duration_and_any_limit(library, limit):
    (part, flags), rows, budget = fitted(library, OWN, 0), flows(150, 1), Budget(3, 2, 2)
    least = brute_force(flags, rows, budget, np.linspace(0, 3, 25))
    found = verify([part], rows, budget, limit=limit)
    assert (found["proven_cost"].fill_null(-1).to_numpy() < least).all()
    check_examples(found, flags, rows, budget)
    if limit == 2000:
        assert (found["cost"].fill_null(np.inf).to_numpy() <= least * 1.03).all()
        assert (found["verdict"] == "undecided").sum() <= 2
    elif library == "sklearn":
        assert "undecided" in found["verdict"]


@pytest.mark.parametrize("library", ["lightgbm", "sklearn"])
def test_proofs_cover_whatever_the_siblings_do(library):
    (part, flags), rows, budget = fitted(library, WITH_SIBLINGS, 0), flows(100, 2), Budget(0, 2, 1)
    least = np.full(len(rows), np.inf)
    for sent, received, same in product(range(3), range(3), np.linspace(0, 1, 9)):
        moved = rows.with_columns(
            pl.col("usual_sent") + sent,
            pl.col("usual_received") + received * (pl.col("usual_received") > 0),
            same_size=same,
        )
        least = np.minimum(least, brute_force(flags, moved, budget).clip(max(sent, received) / 2))
    found = verify([part], rows, budget, limit=5000)
    assert ((found["verdict"] == "proven").to_numpy() == (least == np.inf)).all()
    assert np.allclose(found["proven_cost"].fill_null(0), least.clip(0, 1))
    assert (found["cost"].fill_null(np.inf).to_numpy() == brute_force(flags, rows, budget)).all()
    assert {"proven", "evaded"} <= set(found["verdict"])
    assert library == "lightgbm" or "undecided" in found["verdict"]


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("cut", [2.0**24 + step / 2 for step in range(14)])
def test_rounding_to_float32_and_ties_with_a_split(cut, single):
    part, row = stump("sent", cut, 1.0, 0.0, single), one_flow(sent=2**24)
    least = brute_force(flags_of(part), row, Budget(0, 6, 0))
    assert verify([part], row, Budget(0, 6, 0))["cost"].fill_null(np.inf)[0] == least[0]


@pytest.mark.parametrize("name", DERIVED_SIZES)
def test_a_ratio_is_bounded_to_the_last_bit(name):
    row, budget = one_flow(duration=0.1, sent=77, received=13, packets=3), Budget(0.7, 9, 4)
    corner = [
        top * (n in DERIVED_SIZES[name].over)
        for n, top in zip(RAW_SIZES, budget.amounts, strict=True)
    ]
    highest = add_derived_sizes(pad(row, corner))[name][0]
    for cut, verdict in ((highest, "proven"), (np.nextafter(highest, 0), "evaded")):
        assert verify([stump(name, cut, 1.0, 0.0)], row, budget)["verdict"][0] == verdict


def test_a_monotone_part_proves_at_once_whatever_the_other_does():
    rows, floor = flows(100, 3), stump("sent", 5.5, -1.0, 1.0)
    found = verify([fitted("sklearn", OWN, 0)[0], floor], rows, DEFAULT_BUDGET, limit=1)
    assert set(found.filter(rows["sent"] > 5)["verdict"]) == {"proven"}


def test_a_large_median_may_move_by_its_rounding():
    # A median of 2**25 + 2 is stored as 2**25, and with one byte more as 2**25 + 4.
    part, row = stump("usual_sent", 2.0**25 + 3, 1.0, 0.0), one_flow(usual_sent=2**25)
    assert verify([part], row, Budget(0, 1, 0))["verdict"][0] == "undecided"


@pytest.mark.parametrize("library", ["lightgbm", "sklearn"])
def test_black_box_search_finds_most_evasions_and_proves_nothing(library):
    (part, flags), rows = fitted(library, OWN, 1), flows(200, 4)
    least, found = brute_force(flags, rows, SMALL), examine(flags, rows, SMALL)
    check_examples(found, flags, rows, SMALL)
    assert "proven" not in found["verdict"] and found["proven_cost"].is_null().all()
    cost = found["cost"].fill_null(np.inf).to_numpy()
    assert (cost == least)[(least > 0) & (least < np.inf)].mean() > 0.75
    exact = examine(flags, rows, SMALL, [part])["cost"].fill_null(np.inf).to_numpy()
    assert (exact == least).all()


@pytest.mark.parametrize("known", [False, True])
def test_an_example_adds_only_what_it_needs(known):
    part = stump("sent", 300.5, 1.0, -1.0)
    found = examine(flags_of(part), one_flow(), DEFAULT_BUDGET, [part] if known else None)
    assert found.select("cost", *ADDED).row(0) == pytest.approx(
        (300 / 1024, 0, 300, 0, 0), rel=0.01
    )


def test_the_search_is_never_weaker_than_appcons_attacks():
    for step in STEPS:
        found = examine(lambda r, s=step: r["packets"] != 1 + s.packets, one_flow(), DEFAULT_BUDGET)
        assert found["add_packets"][0] == step.packets


def test_examples_must_pass_the_detector_itself():
    part = stump("sent", 2.5, 1.0, -1.0)
    found = examine(lambda rows: np.ones(len(rows), bool), one_flow(), SMALL, [part])
    assert found.select("verdict", "cost").row(0) == ("undecided", None)
    with pytest.raises(InputError, match="does not flag"):
        examine(lambda rows: np.zeros(len(rows), bool), one_flow(), SMALL, [part])


@pytest.mark.parametrize("known", [False, True])
def test_replay_drops_an_example_that_moves_its_own_median_and_finds_one_that_allows_for_it(known):
    trees = Trees(
        width=1,
        roots=[0],
        feature=[0, -1, 0, -1, -1],
        threshold=[1.5, 0, 3.5, 0, 0],
        left=[1, -1, 3, -1, -1],
        right=[2, -1, 4, -1, -1],
        value=[0, -1, 0, 1, -1],
    )
    parts = [stump("sent", 2.5, 1.0, -1.0), TreePart(trees, ("usual_sent",), 0.0)]
    flags, row, given = flags_of(*parts), one_flow(usual_sent=1), parts if known else None

    def alone(added):
        return flags(pad(row, added).with_columns(usual_sent="sent"))

    assert examine(flags, row, SMALL, given)["add_sent"][0] == 2
    assert examine(flags, row, SMALL, given, replay=alone)["add_sent"][0] == 3
    assert examine(flags, row, Budget(0, 2, 0), given, replay=alone)["verdict"][0] == "undecided"


def test_no_flows_and_bad_input():
    part = stump("sent", 2.5, 1.0, -1.0)
    assert examine(flags_of(part), one_flow().clear(), SMALL, [part]).is_empty()
    for row, budget, words in [
        (one_flow(sent=np.nan), SMALL, "finite"),
        (one_flow(duration=-1), SMALL, "negative"),
        (one_flow().drop("packets"), SMALL, "lack packets"),
        (one_flow(), Budget(-1, 1, 1), "budget"),
    ]:
        with pytest.raises(InputError, match=words):
            verify([part], row, budget)
