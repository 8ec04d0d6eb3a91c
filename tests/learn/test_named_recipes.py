from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import refusal
from outbreak import catalogue_model, infected_office, office_model
from sklearn.datasets import make_classification

import stoutflow
from stoutflow import InputError
from stoutflow.execution.flows import sort_flows_by_time
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.catalogue import CATALOGUE
from stoutflow.learn.classifiers import truth_of
from stoutflow.learn.fitting import Part, fit_and_score
from stoutflow.learn.named import Examples, row_folds
from stoutflow.learn.recipes import RECIPES

MALICIOUS = pl.col("label").eq_missing("malicious")


def found(scores):
    return (scores.filter(side)["malicious"].mean() for side in (MALICIOUS, ~MALICIOUS))


def test_what_cannot_be_saved_is_refused_before_reading(tmp_path):
    assert all((name in RECIPES) == entry.savable for name, entry in CATALOGUE.items())
    (junk := tmp_path / "junk").write_bytes(b"\0" * 99)
    assert "cannot be saved" in refusal("train", junk, "--recipe", "svm", "-o", tmp_path / "m")


@pytest.mark.parametrize("recipe", ["logistic", "lightgbm"])
def test_a_catalogue_recipe_finds_other_hosts_at_about_the_rate_asked(recipe, tmp_path):
    catalogue_model(recipe).save(tmp_path / "m")
    scores = stoutflow.score(tmp_path / "m", infected_office(seed=1))
    recall, fpr = found(scores)
    assert recall > 0.8
    assert fpr < 0.02
    assert not scores["proven"].any()
    assert scores["reasons"].drop_nulls().str.contains(r"^[^:;]+: [^;]+(; [^:;]+: [^;]+){2}$").all()
    assert ((scores["score"] > 0.5) == scores["malicious"]).all()


def test_clean_flows_are_enough_for_pcc():
    clean = infected_office().filter(~MALICIOUS)
    with pytest.raises(InputError, match="the default recipe"):
        stoutflow.train(clean, recipe="logistic")
    model = stoutflow.train(clean, recipe="pcc", fpr=0.005)
    assert model.card.held_out.recall is None
    scores = stoutflow.score(model, infected_office(seed=1))
    beacons = scores.filter(family="beacon")
    assert beacons["malicious"].mean() > 0.9
    assert beacons["reasons"].str.contains("from a fixed beat: 0.").all()
    assert scores.filter(~MALICIOUS)["malicious"].mean() < 0.02


def test_the_stored_classifier_of_flows_still_opens_and_detects():
    path = Path(__file__).parent / "stored/flow-classifier-v1.json"
    recall, fpr = found(stoutflow.score(path, infected_office(seed=1)))
    assert recall > 0.5
    assert fpr < 0.02


@pytest.mark.parametrize("recipe", ["hardened", "logistic"])
def test_a_trial_on_flows_gives_what_train_and_score_give(recipe):
    train, test = (sort_flows_by_time(infected_office(seed)) for seed in (0, 1))
    parts = (Part(f, f.select(MALICIOUS).to_series(), f["family"]) for f in (train, test))
    model = office_model() if recipe == "hardened" else catalogue_model(recipe)
    local = LocalNetworks.given(["10.0.0.0/8"])
    trial = fit_and_score(recipe, *parts, fpr=model.card.fpr, local=local)
    scores = stoutflow.score(model, test)
    assert np.allclose(np.sort(trial.verdicts["score"]), scores["score"].sort())


def test_a_trial_takes_unsavable_recipes_and_leaves_out_unlabelled_rows():
    matrix, y = make_classification(600, 5, class_sep=2, random_state=0)
    rows, even = pl.DataFrame(matrix), np.arange(600) % 2 == 0
    parts = (Part(rows, pl.Series(y == 1).scatter(np.flatnonzero(m), None)) for m in (even, ~even))
    trial = fit_and_score("svm", *parts, fpr=0.05)
    assert (trial.verdicts["malicious"].to_numpy() == y[even]).mean() > 0.9


def test_copies_of_a_row_share_a_fold():
    rows = pl.DataFrame({"x": np.arange(90) % 30})
    fold = row_folds(Examples(rows, truth_of(rows["x"] < 9, None)), seed=0).fold
    assert (fold[:30] == fold[30:60]).all()
    assert np.bincount(fold[:9]).tolist() == [3, 3, 3]


def test_pcc_delivers_about_its_rate_on_three_unlike_devices(data):
    devices = ("Tenvis_Cam", "Wemo_SmartPlug", "Ring_Doorbell")
    flows = stoutflow.read_flows([data / "field/home-devices" / name for name in devices])
    earlier, later = flows.head(flows.height // 2), flows.tail(flows.height // 2)
    model = stoutflow.train(earlier, recipe="pcc", fpr=0.01)
    share = stoutflow.score(model, later)["malicious"].mean()
    print(f"false positives {share:.4f}")
    assert 0.005 < model.card.held_out.false_positive_rate < 0.015
    assert 0.005 < share < 0.04  # with the 2% that `scan` rates high, and training left out
