import json
import lzma
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import refusal
from command import stoutflow as run
from outbreak import infected_office, office_model
from sklearn.metrics import accuracy_score

import stoutflow
from stoutflow import InputError
from stoutflow.learn.classifiers import verdicts
from stoutflow.report.audit_summary import verdict
from stoutflow.report.table import write_table
from stoutflow.run.score_table import load_table_for_model

STORED = Path(__file__).parent / "stored"


def synthetic(seed, new=0):
    """Benign bytes follow packets. Floods are short, and the `new` attack breaks that link."""
    rng = np.random.default_rng(seed)
    kind = rng.permutation(["normal"] * 600 + ["flood"] * 100 + ["tunnel"] * new)
    packets = rng.integers(5, 200, len(kind))
    size = np.where(kind == "tunnel", 40_000 // packets + (packets < 60) * 9_000, 100 * packets)
    columns = {
        "id": np.arange(len(kind)),
        "duration": np.where(kind == "flood", 0, 5) + rng.random(len(kind)).round(3),
        "src_bytes": size,
        "dst_bytes": 3 * 100 * packets,
        "src_packets": packets,
        "dst_packets": packets + rng.integers(3, size=len(kind)),
        "service": rng.choice(["web", "mail", "80"], len(kind)),
        "kind": kind,
    }
    return pl.DataFrame(columns)


def saved(frame, path):
    frame.write_csv(path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = saved(synthetic(0), tmp_path_factory.mktemp("table") / "train.csv")
    stoutflow.train(path, label="kind", fpr=0.02).save(path.with_suffix(".model"))
    return path.with_suffix(".model")


def test_train_names_the_dropped_columns_and_repeats_itself(model, tmp_path):
    again = tmp_path / "again.model"
    done = run("train", model.with_suffix(".csv"), "--label", "kind", "--fpr", "0.02", "-o", again)
    assert "Left out of the features (named like an id): id." in done.stderr
    assert "Malicious: 'flood'. Benign: 'normal'." in done.stderr
    assert again.read_bytes() == model.read_bytes()
    assert "id" not in stoutflow.load_model(again).detector.reads


def test_score_keeps_the_rows_and_reports_new_attack_types_apart(model, tmp_path):
    test, out = synthetic(1, new=50), tmp_path / "scores.csv"
    said = run("score", model, saved(test, tmp_path / "test.csv"), "-o", out).stdout
    scores = pl.read_csv(out)
    assert scores.drop("score", "malicious", "proven").equals(test)
    assert not scores["proven"].any()
    assert ((scores["score"] > 0.5) == scores["malicious"]).all()
    assert f"{accuracy_score(test['kind'] != 'normal', scores['malicious']):.2%} of 750" in said
    found = dict(scores.group_by("kind").agg(pl.mean("malicious")).rows())
    assert f"unseen types   {found['tunnel']:.2%} of 50 rows (1 type)" in said
    assert found["flood"] == 1
    assert found["tunnel"] > 0.6
    assert found["normal"] < 0.05


def test_no_label_another_order_and_odd_categories_are_scored(model, tmp_path):
    test = synthetic(1)
    whole = stoutflow.score(model, saved(test, tmp_path / "a.csv"))
    digits = test.filter(service="80").drop("kind")
    part = stoutflow.score(model, saved(digits[:, ::-1], tmp_path / "b.csv"))
    assert part["score"].equals(whole.filter(service="80")["score"])
    new = test.filter(kind="flood").with_columns(service=pl.lit("gopher"), score=7)
    scores = stoutflow.score(model, saved(new, tmp_path / "c.csv"))
    assert scores["malicious"].all()
    assert set(scores["score.1"]) == {"7"}


def test_missing_columns_and_the_wrong_kind_of_input_are_named(model, tmp_path):
    with pytest.raises(InputError, match="model reads: duration, service"):
        stoutflow.score(model, saved(synthetic(1).drop("duration", "service"), tmp_path / "t.csv"))
    write_table([infected_office().drop("src_packets")], flows := tmp_path / "flows.csv")
    assert "trained on a table" in refusal("score", model, flows, "-o", tmp_path / "out.csv")
    with pytest.raises(InputError, match="trained on a table"):
        stoutflow.scan(infected_office(), model=model)
    with pytest.raises(InputError, match="needs flows"):
        stoutflow.train(flows, label="label", recipe="hardened")


def test_pcc_learns_from_a_clean_table_and_other_recipes_point_to_it(tmp_path):
    clean = saved(synthetic(0).filter(kind="normal"), tmp_path / "clean.csv")
    with pytest.raises(InputError, match="--recipe pcc"):
        stoutflow.train(clean, label="kind", fpr=0.02)
    pcc = stoutflow.train(clean, label="kind", fpr=0.02, recipe="pcc")
    scores = stoutflow.score(pcc, saved(synthetic(1, new=50), tmp_path / "test.csv"))
    assert scores.filter(kind="tunnel")["malicious"].mean() > 0.9
    assert scores.filter(kind="normal")["malicious"].mean() < 0.05


def test_pcc_learns_the_same_from_a_clean_table_with_no_label_column(tmp_path):
    clean, test = synthetic(0).filter(kind="normal"), saved(synthetic(1), tmp_path / "test.csv")
    labelled, bare = saved(clean, tmp_path / "a.csv"), saved(clean.drop("kind"), tmp_path / "b.csv")
    models = [
        stoutflow.train(path, label=label, fpr=0.02, recipe="pcc")
        for path, label in ((labelled, "kind"), (bare, "none"))
    ]
    assert stoutflow.score(models[0], test).equals(stoutflow.score(models[1], test))
    assert load_table_for_model(models[1], test).malicious.is_null().all()  # not vouched for
    with pytest.raises(InputError, match="no row is labelled malicious"):
        stoutflow.train(bare, label="none", fpr=0.02)


def test_a_sites_networks_and_zone_do_not_stop_work_on_a_table(model):
    path, site = model.with_suffix(".csv"), {"local": ["10.0.0.0/8"], "tz": "Europe/Prague"}
    assert stoutflow.score(model, path, **site).equals(stoutflow.score(model, path))
    with pytest.raises(InputError, match="--until: for flows only"):
        stoutflow.train(path, label="kind", until="2024-01-01", **site)


def test_the_default_recipe_on_held_out_rows_of_nsl_kdd(data, tmp_path):
    text = lzma.decompress((data / "tables/nsl-kdd/KDDTrain+_20Percent.txt.xz").read_bytes())
    lines, train, test = text.splitlines(keepends=True), tmp_path / "a.txt", tmp_path / "b.txt"
    train.write_bytes(b"".join(lines[:3000]))
    test.write_bytes(b"".join(lines[-3000:]))
    flagged = stoutflow.score(stoutflow.train(train, fpr=0.01), test)["malicious"].to_numpy()
    normal = np.array([line.split(b",")[41] == b"normal" for line in lines[-3000:]])
    assert flagged[~normal].mean() > 0.97
    assert flagged[normal].mean() < 0.025


def test_an_audit_finds_paddings_that_work_on_the_file_and_proves_nothing(tmp_path):
    test = synthetic(1)
    path = saved(test, tmp_path / "test.csv")
    tree = stoutflow.train(path, label="kind", fpr=0.02, recipe="tree")
    report = stoutflow.audit_model(tree, path)
    assert report.figures["clean"] == report.figures["evaded"] == 1
    assert report.figures["proven"] == report.figures["proven_within"] == 0
    assert "not recomputed" in report.notes[-1]
    assert "malicious rows" in verdict(report)
    padded = test[report.verdicts["row"]].with_columns(
        pl.col("duration") + report.verdicts["add_duration"]
    )
    assert not stoutflow.score(tree, saved(padded, tmp_path / "padded.csv"))["malicious"].any()


def test_real_tables_that_cannot_be_padded_or_read_as_flows_say_so(data, tmp_path):
    kdd = data / "tables/nsl-kdd/KDDTrain+_20Percent.txt.xz"
    tree = stoutflow.train(kdd, recipe="tree", fpr=0.01)
    assert "difficulty" not in tree.detector.reads
    with pytest.raises(InputError, match="lacks some of those columns"):
        stoutflow.audit_model(tree, kdd)
    with pytest.raises(InputError, match="cannot be read as flows"):
        stoutflow.score(office_model(), kdd)


@pytest.mark.parametrize("threshold", [0.0, 1e-300, 0.3, 1 - 1e-16, 1.0])
def test_the_score_keeps_the_order_and_crosses_a_half_at_the_threshold(threshold):
    probability = np.sort([0, 0.1, threshold, min(np.nextafter(threshold, 2), 1), 0.9, 1])
    found = verdicts(probability, threshold)
    assert found["score"].is_sorted()
    assert found["score"].is_between(0, 1).all()
    assert (found["score"] > 0.5).to_list() == list(probability > threshold)


def test_the_stored_model_of_a_table_still_opens_and_damage_is_refused(tmp_path):
    path, test = STORED / "table-classifier-v1.json", saved(synthetic(1), tmp_path / "test.csv")
    scores = stoutflow.score(path, test)
    assert (scores["malicious"] == (scores["kind"] == "flood")).mean() > 0.97
    damaged = json.loads(path.read_text())
    damaged["detector"]["encoding"]["numbers"].pop()
    (tmp_path / "bad").write_text(json.dumps(damaged))
    with pytest.raises(InputError, match="damaged model"):
        stoutflow.load_model(tmp_path / "bad")
