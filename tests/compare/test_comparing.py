import json
import shlex
import sys
import time
from functools import partial

import numpy as np
import polars as pl
import pytest
from browser import chromium
from incidents import infected_office
from inline import InlineWorker
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import confusion_matrix
from sklearn.naive_bayes import GaussianNB
from typer.testing import CliRunner

import stoutflow
from stoutflow.cli import app
from stoutflow.compare import core, data, trial
from stoutflow.compare.names import FOR_FLOWS, FOR_TABLES, Scope, resolve
from stoutflow.compare.report.summary import verdict
from stoutflow.compare.schedule import Worker
from stoutflow.compare.trial import survival
from stoutflow.read.options import ReadOptions
from stoutflow.read.tables import SizeColumns, TableOptions
from stoutflow.run.labelled import sample_flows

MARKUP = "<script>[red]x"


def table(path, seed, kinds=("flood", MARKUP)):
    """Synthetic: each attack is far out in a column of its own, and "new" looks benign."""
    rng = np.random.default_rng(seed)
    kind = np.array(["normal"] * 900 + [name for name in kinds for _ in range(100)])
    columns = {
        "rate": rng.normal(size=len(kind)) + 20 * (kind == "flood"),
        "<b>size": rng.normal(size=len(kind)) + 20 * (kind == MARKUP),
        "noise": rng.normal(size=len(kind)),
        "service": rng.choice(["http", "<i>dns"], len(kind)),
        "kind": kind,
    }
    pl.DataFrame(columns).write_csv(path)
    return path


def run(*args):
    done = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


@pytest.fixture(autouse=True)
def inline(monkeypatch):
    monkeypatch.setattr(core, "Worker", InlineWorker)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return table(tmp_path_factory.mktemp("compare") / "my table.csv", 0)


def test_command_reports_and_its_train_line_works(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, document = tmp_path / "c.html", tmp_path / "c.json"
    test = table(tmp_path / "test.csv", 1, ("flood", MARKUP, "new"))
    recipes = ("--recipe", "logistic", "--recipe", "knn")
    options = ("--label", "kind", "--test", test, "--html", page, "--json", document)
    out = run("compare", train, *recipes, *options).stdout
    report = json.loads(document.read_text())
    assert (report["best"], report["split"], report["unseen"]) == ("logistic", "test", ["new"])
    assert MARKUP in out
    assert report["train_command"] in out
    assert set(list(report["portrait"]["importance"])[:2]) == {"rate", "<b>size"}

    # The figures are those of the model that the printed line trains.
    run(*shlex.split(report["train_command"])[1:])
    run("score", "best.model", test, "-o", "scored.csv")
    scored = pl.read_csv(tmp_path / "scored.csv")
    rates = confusion_matrix(scored["kind"] != "normal", scored["malicious"], normalize="true")
    (figures,) = (result["figures"] for result in report["results"] if result["savable"])
    assert [figures[name]["mean"] for name in ("fpr", "recall")] == pytest.approx(rates[:, 1])
    unseen = scored.filter(kind="new")["malicious"].mean()
    assert figures["unseen_recall"]["mean"] == pytest.approx(unseen)

    with chromium() as browser:
        browser.open(page)
        assert browser.requests() == [page.as_uri()]
        assert not browser.complaints()
        assert not browser.texts("script, main b, i")
        assert MARKUP in browser.texts("#classes td")
        assert "<b>size" in browser.texts("#factors text")
        assert "<i>dns" in browser.texts(".counts td")
        assert len(browser.texts("#curves polyline")) == 4


def test_own_estimators_are_ranked_and_hanging_or_failing_ones_left_out(train, monkeypatch):
    class Impatient(Worker):
        def run(self, seconds, work, *args):
            hangs = args and args[0].name == "hangs"
            return super().run(0.1 if hangs else seconds, work, *args)

    class Hangs(GaussianNB):
        def fit(self, *_):
            time.sleep(3600)

    class Fails(GaussianNB):
        def fit(self, *_):
            raise RuntimeError("no luck")

    monkeypatch.setattr(core, "Worker", Impatient)
    mine = {
        "hangs": Hangs(),
        "fails": Fails(),
        "ridge": RidgeClassifier(),
        "dummy": DummyClassifier(),
    }
    report = stoutflow.compare_recipes(
        train, label="kind", recipes=[], estimators=mine, folds=4, budget=3600, classes="FLOOD"
    )
    assert report.left_out.keys() == {"hangs", "fails"}
    assert "time budget" in report.left_out["hangs"]
    assert report.left_out["fails"] == "no luck"
    ridge, dummy = report.results
    assert (ridge.name, ridge.recall_by_class, dummy.mean("recall")) == ("ridge", {"flood": 1}, 0)
    assert len(ridge.figures["fpr"].folds) == 4
    assert 0.003 < ridge.mean("fpr") < 0.03
    assert report.best is report.train_command is None
    assert "dummy flags nothing at this rate: try a higher --fpr." in report.notes


def test_multi_class(train):
    report = stoutflow.compare_recipes(
        train, label="kind", recipes="bayes", classes="multi", folds=2
    )
    (result,) = report.results
    assert result.recall_by_class == {"flood": 1, MARKUP: 1}
    assert result.mistaken_for == {"flood": 0, MARKUP: 0}
    assert result.mean("macro_f_measure") == 1
    assert verdict(report).startswith("bayes tells the classes apart best: 100.0% macro F")


def test_the_default_recipes_all_finish_and_find_attacks(train):
    report = stoutflow.compare_recipes(train, label="kind", folds=2, fpr=0.02)
    assert {result.name for result in report.results} == set(FOR_TABLES)
    assert min(result.mean("recall") for result in report.results) > 0.4
    assert max(result.mean("fpr") for result in report.results) < 0.06


def test_notes_name_a_missed_rate_and_a_test_of_new_attacks_only(train, tmp_path):
    drifted = pl.read_csv(table(tmp_path / "new.csv", 1, ("new",))).with_columns(rate=20.0)
    drifted.write_csv(test := tmp_path / "new.csv")
    report = stoutflow.compare_recipes(train, test=test, label="kind", recipes="bayes")
    assert report.notes[0] == "Far more false positives than --fpr asked for: bayes 100.00%."
    assert "new attacks only" in report.notes[1]


def test_a_spent_budget_is_refused(train, monkeypatch):
    monkeypatch.setattr(core, "Worker", Worker)
    with pytest.raises(stoutflow.InputError, match="no recipe gave a result"):
        stoutflow.compare_recipes(train, label="kind", budget=1e-6)


def test_times_that_cannot_split_the_folds_are_named(train):
    rows = pl.read_csv(train).with_columns(ts=(1.7e9 + pl.int_range(pl.len()) % 97).cast(str))
    options = {"label": "kind", "recipes": "bayes", "folds": 2}
    assert stoutflow.compare_recipes(rows, **options).split == "time"
    rows[4, "ts"] = "soon"
    report = stoutflow.compare_recipes(rows, **options)
    assert report.split == "random"
    assert "Folds cannot be split by time: the frame: row 5: bad time ('soon')." in report.notes


def test_flows_are_grouped_by_host_and_padded(monkeypatch):
    monkeypatch.setattr(trial, "_TRIED", 30)
    flows = infected_office().with_columns(pl.col("label").fill_null("benign"))
    report = stoutflow.compare_recipes(
        flows, recipes=["hardened", "bayes"], folds=2, fpr=0.02, local="10.0.0.0/8"
    )
    assert " --local 10.0.0.0/8 " in report.train_command
    assert (report.split, report.ranked_by, report.left_out) == ("host", "padded_f_measure", {})
    (hardened,) = (result for result in report.results if result.name == "hardened")
    recalls = [hardened.mean(name) for name in ("proven_recall", "padded_recall", "recall")]
    assert 0.5 < recalls[0] <= recalls[1] <= recalls[2]


def test_a_large_log_is_sampled_and_prevalence_still_counts_all_of_it(monkeypatch):
    flows = infected_office().with_columns(pl.col("label").fill_null("benign"))
    request = data.Request(flows, None, TableOptions(), None, (), ReadOptions(), 0)
    whole = data.read_dataset(request)
    reader = sys.modules[data.read_labelled_flows.__module__]
    monkeypatch.setattr(reader, "sample_flows", partial(sample_flows, max_count=1200))
    some = data.read_dataset(request)
    assert some.rows.height < 0.7 * whole.rows.height
    assert "seeded sample" in some.notes[0]
    of_whole, of_some = (
        d.rows.select("host", "time").hstack(d.features.select("server_clients"))
        for d in (whole, some)
    )
    assert set(of_some.rows()) < set(of_whole.rows())
    crowds = [d.part(np.arange(5)).crowd(d.local).client_counts["server"] for d in (whole, some)]
    assert crowds[0].sort("key").equals(crowds[1].sort("key"))


def test_padding_a_table_evades_a_rule_on_its_duration():
    def decide(rows):
        return rows.select(malicious=pl.col("ms") < 150_000)

    rows = pl.DataFrame({"ms": [0.0, 29_000, 31_000, 90_000]}).with_columns(
        out=1000.0, back=1000.0, asked=2.0, answered=2.0
    )
    assert (
        survival(decide, rows, SizeColumns("ms", "out", "back", "asked", "answered", 0.001), 0)
        == 0.5
    )


def test_requests_pass_over_recipes_that_do_not_apply():
    assert resolve(["default"], Scope(True, False)) == list(FOR_FLOWS)
    everything = resolve(["all"], Scope(False, False))
    assert set(FOR_TABLES) < set(everything)
    assert "hardened" not in everything
    assert "pcc" not in resolve(["default"], Scope(False, True))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipes": "forrest"}, "no recipe 'forrest'"),
        ({"recipes": "hardened"}, "needs flows"),
        ({"recipes": "asnm"}, "reads packets"),
        ({"classes": "worm"}, "no attack class 'worm'"),
        ({"classes": "multi", "fpr": 0.1}, "takes no --fpr"),
        ({"fpr": 0.0001}, "too few"),
        ({"since": "2024-01-01"}, "--since: for flows only"),
        ({"folds": 1}, "--folds"),
        ({"budget": float("nan")}, "--budget"),
        ({"estimators": {"mine": GaussianNB}}, "not an instance"),
        ({"estimators": {"forest": GaussianNB()}}, "another name"),
    ],
)
def test_refusals(train, options, cause):
    with pytest.raises(stoutflow.InputError, match=cause):
        stoutflow.compare_recipes(train, label="kind", **options)
