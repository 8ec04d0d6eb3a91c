"""The Python that the pages of version 0.1.0 show runs, and results have the fields they name."""

import json
from dataclasses import asdict
from ipaddress import ip_network
from pathlib import Path

import polars as pl
import pytest
from command import stoutflow as command
from sklearn.ensemble import RandomForestClassifier
from watching import HEADER, LINES

import stoutflow
from stoutflow.audit.search import examine
from stoutflow.evade.threat import DEFAULT_BUDGET
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.catalogue import CATALOGUE
from stoutflow.learn.metrics import evaluate
from stoutflow.learn.portable.encoding import Encoding
from stoutflow.learn.portable.exporters import export
from stoutflow.papers.comparison import Comparison, Figure, Row, Table
from stoutflow.run.collector import Collector

MODEL = Path(__file__).parents[1] / "learn/stored/model-1.json"
AUDIT_FIGURES = (
    "clean fpr grid grid_worst severity proven proven_within evaded undecided padded"
    " jittered slowed covered new_port new_server split"
)


def has_fields(value, names):
    """Whether each name is a key, a column or an attribute. It fails with those that are not."""
    known = value if isinstance(value, dict | pl.DataFrame) else dir(value)
    assert [name for name in names.split() if name not in known] == []
    return True


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    (directory / "log.csv").write_text(HEADER + "".join(LINES))
    (directory / "labels.txt").write_text("malicious port=4444 family=beacon\n")
    rows = (f"{n % 7 + 9 * (n % 2)},{n % 5},{('ok', 'bad')[n % 2]}\n" for n in range(600))
    (directory / "table.csv").write_text("a,b,kind\n" + "".join(rows))
    return directory


def test_scan_show_and_score(directory):
    flows = stoutflow.read_flows(directory / "log.csv")
    host = stoutflow.scan(flows, local=["10.0.0.0/8"]).hosts[0]
    assert has_fields(host, "ip severity") and host.evidence[0].summary
    conversation = stoutflow.show(flows, host=host.ip).sides["as_client"].conversations[0]
    assert has_fields(conversation, "server names flows usual_gap")
    assert has_fields(stoutflow.load_model(MODEL), "card save")
    assert has_fields(stoutflow.score(MODEL, flows), "score malicious proven")


def test_an_audit_s_json(directory):
    command("audit", MODEL, "log.csv", "--labels", "labels.txt", "--json", "a.json", cwd=directory)
    audit = json.loads((directory / "a.json").read_text())
    assert has_fields(
        audit, "techniques examples benign families examined verdict detector measured"
    )
    assert has_fields(audit, "notes input input_detail")
    assert has_fields(audit["figures"], AUDIT_FIGURES)
    assert has_fields(audit["recalls"]["clean"], "mean overall by_family fpr")
    assert len(audit["grid"]) == 135
    assert has_fields(
        audit["grid"][0], "group step added recall severity impossible recall_of_possible"
    )
    assert has_fields(audit["budgets"][0], "seconds bytes packets proven not_evaded")


def test_auditing_one_s_own_model(directory):
    flows, labels = stoutflow.read_flows(directory / "log.csv"), directory / "labels.txt"
    rows = stoutflow.flow_features(flows, labels=labels).drop_nulls("label")
    forest = RandomForestClassifier(2, max_depth=3, random_state=0)
    forest.fit(rows.drop("label", "family"), rows["label"] == "malicious")
    report = stoutflow.audit_model(forest, flows, labels=labels, threshold=0.5)
    assert has_fields(report.figures, AUDIT_FIGURES) and report.figures["clean"] > 0.5
    assert has_fields(report.verdicts, "row family verdict cost")


def test_searching_with_a_stored_detector(directory):
    flows, detector = (
        stoutflow.read_flows(directory / "log.csv"),
        stoutflow.load_model(MODEL).detector,
    )
    prevalence = NetworkPrevalence.of(flows, LocalNetworks.given(["10.0.0.0/8"]))
    features = detector.describe(flows, prevalence).filter(flows["dst_port"] == 4444).head(5)

    def predict_malicious(rows):
        return detector.decide(rows)["malicious"].to_numpy()

    verdicts = examine(predict_malicious, features, DEFAULT_BUDGET, detector.tree_parts())
    assert has_fields(
        verdicts, "verdict cost add_duration add_sent add_received add_packets proven_cost"
    )
    assert verdicts.height == 5


def test_the_flow_table(directory):
    flows = stoutflow.read_flows(directory / "log.csv")
    assert has_fields(
        flows, "start duration src_ip src_port dst_ip dst_port proto packets src_packets"
    )
    assert has_fields(
        flows, "dst_packets src_bytes dst_bytes byte_layer outcome state direction src_tos"
    )
    assert has_fields(flows, "dst_tos service label family origin_id")


def test_a_table_and_the_catalogue(directory):
    table = stoutflow.read_table([directory / "table.csv"], "kind=ok")
    assert has_fields(
        table, "features malicious classes dropped leaks aside rows hosts times sizes ledger"
    )
    assert stoutflow.read_table(directory / "table.csv", labelled=False).features.height == 600
    encoding = Encoding.learn(table.features, ["a", "b"])
    matrix = encoding.matrix(table.features)
    model = CATALOGUE["adaboost-tree"].make(seed=0).fit(matrix, table.classes)
    assert evaluate(table.classes, model.predict(matrix)).weighted.f_measure == 1
    assert export(model).probability(matrix) == pytest.approx(model.predict_proba(matrix)[:, 1])
    assert has_fields(CATALOGUE["pcc"], "savable multi_class benign_only most_rows")


def test_a_comparison_s_json(directory):
    options = ("--label", "kind=ok", "--recipe", "bayes", "--folds", 2, "--json", "c.json")
    command("compare", "table.csv", "--fpr", 0.05, *options, cwd=directory)
    comparison = json.loads((directory / "c.json").read_text())
    assert has_fields(
        comparison, "best train_command split ranked_by left_out unseen notes portrait"
    )
    (result,) = comparison["results"]
    assert has_fields(result, "name savable subsample recall_by_class roc precision_recall")
    assert has_fields(
        result["figures"], "recall fpr precision f_measure g_mean accuracy class_recall"
    )
    assert has_fields(result["figures"], "pr_auc fit_seconds score_seconds")
    assert has_fields(result["figures"]["recall"], "mean sd folds")


def test_a_paper_s_figures():
    figure = {"value": 1, "low": None, "high": None, "bound": None}
    row = {"measure": "m", "unit": "share", "ours": figure, "published": None}
    assert asdict(Comparison("p", (Table("t", (Row("m", "share", Figure(1)),)),))) == {
        "paper": "p",
        "tables": ({"title": "t", "rows": (row,), "notes": ()},),
        "notes": (),
    }


def test_the_collector():
    with Collector("0", allowed=[ip_network("127.0.0.0/8")]) as collector:
        assert collector.take(Ledger()) is None
        collector.restore(json.loads(json.dumps(collector.snapshot())))
        assert collector.counts()["datagrams_refused"] == 0
