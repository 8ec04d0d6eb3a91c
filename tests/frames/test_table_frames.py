"""Synthetic tables as frames and files: labels, leak detection and user pipelines."""

import html
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from inline import InlineWorker
from outbreak import infected_office
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from traffic import office, table
from typer.testing import CliRunner

import stoutflow
from stoutflow import InputError, InputWarning
from stoutflow.cli import app
from stoutflow.papers.comparison import Comparison, Figure, Row, Table

pytestmark = pytest.mark.filterwarnings("ignore::stoutflow.InputWarning")
XSS_PAYLOAD = '<img src=x onerror="alert(1)">'


def build_frame(seed=0):
    """Return rows sorted by label. `duration` separates the classes, and `syn` nearly does."""
    rng = np.random.default_rng(seed)
    attack = np.arange(500) >= 400
    packets = rng.integers(5, 50, 500)
    columns = {
        "duration": np.where(attack, 0, 5) + rng.random(500).round(3),
        "bytes_out": 100 * packets + rng.integers(50, size=500),
        "bytes_in": 300 * packets,
        "packets_out": packets,
        "packets_in": packets + rng.integers(3, size=500),
        "syn": (attack ^ (rng.random(500) < 0.02)).astype(int),
        "proto": np.where(attack, "UDP", "TCP"),
        "kind": np.where(attack, rng.choice(["flood", "probe"], 500), "normal"),
    }
    return pd.DataFrame(columns, index=[f"r{n}" for n in range(500)])


FEATURES = list(build_frame().columns[:-1])


def build_pipeline(*numeric_columns):
    columns = make_column_transformer(
        (OneHotEncoder(), ["proto"]), ("passthrough", list(numeric_columns))
    )
    return make_pipeline(columns, DecisionTreeClassifier(random_state=0))


@pytest.mark.parametrize(
    ("leak", "reason"),
    [
        (lambda f: f["kind"] != "normal", "is a second label"),
        (lambda f: np.where(f["kind"] == "normal", 1, -1), "is a second label"),
        (lambda f: f["kind"].map({"flood": "SYN flood", "probe": "nmap"}), "is a second label"),
        (lambda f: ["benign"] * 395 + ["evil"] * 105, "is a second label"),
        (lambda f: [0] * 400 + [3, 4, 7, 9] * 25, "names the attack"),
        (lambda f: ["web", "mail"] * 200 + ["a", "b", "c", "d"] * 25, "names the attack"),
        (lambda f: np.arange(500), "is a row number"),
        (lambda f: np.arange(500) * 7 + 10**6, "is a row number"),
        (lambda f: np.arange(500) * 0.7 + 1.7e9, "holds times in label order"),
        (lambda f: f.index, "has a different value in each row"),
    ],
)
def test_leaks_are_detected_by_content(leak, reason):
    frame = build_frame().assign(x=leak).sample(frac=1, random_state=0)
    with pytest.warns(InputWarning, match=rf"features \({reason}\): x"):
        parsed = stoutflow.read_table(frame, "kind")
    assert (list(parsed.features), parsed.reasons) == (FEATURES, {"x": reason})
    assert parsed.features.index.equals(frame.index)
    assert parsed.malicious.equals(frame["kind"] != "normal")
    chosen = stoutflow.read_table(frame, "kind", keep="x", drop=["syn"])
    assert (chosen.dropped, chosen.features.columns[-1]) == (["syn"], "x")


def test_label_leak_is_detected_in_one_hot_and_flag_columns():
    frame = build_frame().assign(
        x=lambda f: f["kind"], anomaly_flag=lambda f: f["kind"] != "normal"
    )
    frame["syn_flag"] = frame["anomaly_flag"]
    frame["size"] = pd.qcut(frame["bytes_in"], 3, labels=list("abc"))
    frame["service"] = ["web", "mail"] * 200 + ["irc", "ftp"] * 50
    for drop_first in (False, True):
        wide = pd.get_dummies(frame, columns=["x", "service", "size"], drop_first=drop_first)
        dropped = stoutflow.read_table(wide, "kind").dropped
        assert sorted(dropped) == ["anomaly_flag", *wide.filter(regex="^x_")]


def test_categories_are_case_insensitive_and_unseen_values_warn():
    frame = build_frame()[["bytes_in", "proto", "kind"]]
    model = stoutflow.train(frame, label="kind", recipe="tree", fpr=0.05)
    for protocols in (frame["proto"], frame["proto"].str.lower()):
        scores = stoutflow.score(model, frame.assign(proto=protocols))
        assert scores["malicious"].equals(frame["kind"] != "normal")
    with pytest.warns(InputWarning, match="No value of proto was seen in training.*'TCP', 'UDP'"):
        stoutflow.score(model, frame.assign(proto=6))


@pytest.mark.parametrize(
    ("column", "benign", "malicious"),
    [
        ("allowed", "1", "0"),
        ("is_trusted", "True", "False"),
        ("ok", "yes", "no"),
        ("whitelisted", "1", "0"),
        ("not_attack", "1", "0"),
        ("NonAttack", "1", "0"),
        ("y", "normal,allowed", "dos"),
        ("y", "benign,trusted", "dos"),
        ("y", "clean,OK", "dos"),
        ("y", "normal,Non-Attack", "dos"),
        ("y", "Non-Attack", "Attack"),
        ("y", "normal,\uff4eormal", "dos"),
    ],
)
def test_labels_of_ambiguous_polarity_require_benign_values(column, benign, malicious):
    values = [*benign.split(","), malicious]
    frame = pl.DataFrame({"a": 1, column: values})
    with pytest.raises(InputError, match=f"--label {column}=VALUE"):
        stoutflow.read_table(frame, column)
    parsed = stoutflow.read_table(frame, f"{column}={benign}")
    assert parsed.malicious.to_list() == [value == malicious for value in values]
    assert f"Malicious: {malicious!r}." in parsed.notes[0]


def test_frame_and_file_train_and_score_identically(tmp_path):
    frame = build_frame().assign(y=lambda f: f["kind"] != "normal").rename(columns={"kind": "what"})
    frame.assign(note="a\nb").to_csv(path := tmp_path / "t.csv", index=False)
    options = ["--label", "y", "--family", "what", "--drop", "note", "--drop", "syn"]
    train_options = ["--recipe", "tree", "--fpr", "0.05", "-o", str(tmp_path / "model")]
    result = CliRunner().invoke(app, ["train", str(path), *options, *train_options])
    assert "Left out of the features (as asked): syn, note." in result.stderr
    assert "Malicious: 'True'. Benign: 'False'." in result.stderr
    model = stoutflow.train(frame, label="y", family="what", drop="syn", recipe="tree", fpr=0.05)
    saved = stoutflow.load_model(tmp_path / "model")
    assert model.detector.model_dump_json() == saved.detector.model_dump_json()
    assert set(model.card.malicious) == {"flood", "probe"}
    test = build_frame(1).sample(frac=1, random_state=0).assign(tags=[["a"]] * 500)
    scores = stoutflow.score(model, test)
    pd.testing.assert_frame_equal(scores[test.columns], test)
    assert scores["malicious"].equals(test["kind"] != "normal")
    with pytest.warns(InputWarning, match="not in training: bytes_in"):
        stoutflow.score(model, test.assign(bytes_in=np.nan))
    clean = stoutflow.audit_model(model, test.assign(y=False))
    assert (clean.figures["fpr"], clean.figures["clean"]) == (0.2, None)
    assert "recall and evasion were not measured" in clean._repr_html_()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"label": "kind", "drop": "sin"}, "no column 'sin', which --drop names"),
        ({"label": "kind", "keep": "kind"}, "it is a label"),
        ({"drop": "syn"}, "for tables only"),
    ],
)
def test_invalid_column_options_are_rejected(keywords, cause):
    with pytest.raises(InputError, match=cause):
        stoutflow.train(build_frame(), **keywords)


def test_headerless_benchmark_is_detected_in_a_pandas_frame(data):
    path = data / "tables/nsl-kdd/KDDTest-21.txt.xz"
    from_frame, from_file = (
        stoutflow.read_table(pd.read_csv(path, header=None)),
        stoutflow.read_table(path),
    )
    assert from_frame.dropped == ["difficulty"]
    assert pl.from_pandas(from_frame.features).equals(from_file.features)
    # User-defined features are retained, and the difficulty is excluded under any name.
    extended = pd.get_dummies(from_frame.features, columns=["flag"]).assign(
        label=from_frame.classes, n=from_frame.leaks["difficulty"], ratio=lambda f: f["count"] / 7
    )
    parsed = stoutflow.read_table(extended.assign(attack_class=from_frame.malicious))
    assert parsed.dropped == ["n", "attack_class"]
    assert {"flag_sf", "ratio"} < set(parsed.features)


def test_a_pipeline_is_audited_on_its_own_columns(tmp_path):
    """The pipeline needs pandas, a timedelta and an excluded column, and predicts attack names."""
    frame = build_frame().assign(dst_port=53).sample(frac=1, random_state=0)
    frame.loc[frame.index[:5], "kind"] = None
    frame["duration"] = pd.to_timedelta(frame["duration"], unit="s")
    seconds = FunctionTransformer(lambda f: f.assign(duration=f["duration"].dt.total_seconds()))
    labelled, names = frame.dropna(), ["duration", "dst_port"]
    model = make_pipeline(seconds, DecisionTreeClassifier()).fit(labelled[names], labelled["kind"])
    report = stoutflow.audit_model(model, frame, label="kind")
    assert [report.figures[name] for name in ("clean", "fpr", "evaded")] == [1, 0, 1]
    assert "is given dst_port" in " ".join(report.notes)
    verdicts = report.verdicts
    assert verdicts.index.equals(frame.index[verdicts["row"]])
    assert verdicts["family"].tolist() == frame["kind"][verdicts.index].tolist()
    padded = frame.loc[verdicts.index, names]
    padded["duration"] += pd.to_timedelta(verdicts["add_duration"], unit="s")
    assert set(model.predict(padded)) == {"normal"}
    # Fitted on a frame that includes the label, and audited on a file.
    build_frame().to_csv(path := tmp_path / "t.csv", index=False)
    model = build_pipeline("bytes_out").fit(build_frame(), build_frame()["kind"] != "normal")
    assert stoutflow.audit_model(model, path, label="kind").figures["padded"] == 1
    with pytest.raises(InputError, match="reads proto, kind, which the table lacks"):
        stoutflow.audit_model(model, build_frame().drop(columns="proto"), label="kind")


def test_a_pipeline_of_flows_may_read_the_flow_tables_columns():
    frame = infected_office().to_pandas().sample(frac=1, random_state=0)
    malicious, names = frame["label"] == "malicious", ["proto", "src_bytes"]
    model = build_pipeline("src_bytes").fit(frame[names], malicious)
    report = stoutflow.audit_model(model, frame)
    assert report.recalls["clean"].overall == pytest.approx(model.predict(frame[malicious]).mean())
    evaded = report.verdicts.query("verdict == 'evaded'")
    rows = frame.iloc[evaded["row"]]
    assert len(rows)
    assert rows["start"].equals(evaded["start"])
    assert not model.predict(rows.assign(src_bytes=rows["src_bytes"] + evaded["add_sent"])).any()
    with pytest.raises(InputError, match="the model reads proto"):
        stoutflow.audit_model(model, frame.assign(proto="TCP"))


def test_pipelines_are_compared_on_frames(monkeypatch):
    monkeypatch.setattr("stoutflow.compare.core.Worker", InlineWorker)
    select_duration = FunctionTransformer(lambda frame: frame.loc[:, ["duration"]])
    estimators = {
        XSS_PAYLOAD: build_pipeline("bytes_out"),
        "pandas": make_pipeline(select_duration, DecisionTreeClassifier()),
        "blind": DecisionTreeClassifier().fit(build_frame()[["bytes_in"]], [0, 1] * 250),
    }
    comparison = stoutflow.compare_recipes(
        build_frame(),
        test=build_frame(1),
        label="kind",
        recipes=[],
        estimators=estimators,
        fpr=0.05,
    )
    recalls = {r.name: (r.mean("recall"), r.mean("padded_recall")) for r in comparison.results}
    assert (recalls[XSS_PAYLOAD], recalls["pandas"]) == ((1, 1), (1, 0))
    assert recalls["blind"][0] < 0.2
    assert "Malicious: 'flood', 'probe'. Benign: 'normal'." in comparison.notes[-1]
    assert "<svg" in extract_iframe_page(comparison)


def test_clean_traffic_is_audited_with_synthetic_infections():
    flows = table(office(seed=3)).filter(pl.col("start").dt.hour() < 10)

    def is_periodic(rows):
        return (rows["connections"] > 20) & (rows["server_clients"] == 1)

    report = stoutflow.audit_model(is_periodic, flows, features=["connections", "server_clients"])
    assert report.figures["fpr"] == is_periodic(stoutflow.flow_features(flows)).mean()
    assert report.simulated
    assert report.benign == flows.height
    assert 0.5 < report.figures["clean"] <= 1
    assert report.verdicts["row"].count() == 0
    assert "of synthetic malicious flows" in extract_iframe_page(report)


def extract_iframe_page(result):
    """Return the page in a result's iframe, asserting that user text is escaped."""
    frame = re.fullmatch(
        r'<iframe sandbox [^<>]*srcdoc="([^"<>]*)"></iframe>', result._repr_html_()
    )
    page = html.unescape(frame[1])
    assert "<img" not in page
    return page


def test_results_render_in_a_notebook():
    flows = infected_office()
    assert "<svg" in extract_iframe_page(stoutflow.scan(flows))
    assert "203.0.1.9" in extract_iframe_page(stoutflow.show(flows, host="10.0.0.1"))
    frame = build_frame().replace("flood", XSS_PAYLOAD)
    paper = Comparison(XSS_PAYLOAD, (Table("t", (Row(XSS_PAYLOAD, "share", Figure(0.5)),)),))
    for result in (
        stoutflow.read_table(frame, "kind"),
        stoutflow.train(frame, label="kind", recipe="tree", fpr=0.05),
        stoutflow.calls.public(lambda: paper)(),
    ):
        assert "&lt;img" in result._repr_html_()
        assert "<img" not in result._repr_html_()
