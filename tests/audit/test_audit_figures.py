"""Audits of rules so simple that every figure can be worked out on paper."""

import numpy as np
import polars as pl
import pytest
import vendors
from incidents import infected_office
from outbreak import office_model

import stoutflow
from stoutflow.audit.core import audit_features
from stoutflow.audit.flows import evading_flows
from stoutflow.audit.recall import recall_of, sample
from stoutflow.audit.result import Gate
from stoutflow.audit.target import Target
from stoutflow.errors import InputError
from stoutflow.evade.threat import parse_budget
from stoutflow.report.audit_summary import percent

FLOWS = infected_office()


def small_requests(rows):
    assert "label" not in rows
    return rows["sent"] <= 250


def audit_of(feature, rule, **options):
    """Of a rule that reads one feature, so that the others need not be worked out."""
    return stoutflow.audit_model(
        lambda rows: rule(rows[feature]), FLOWS, features=[feature], **options
    )


@pytest.fixture(scope="module")
def report():
    return stoutflow.audit_model(small_requests, FLOWS)


def test_clean_figures(report):
    benign = FLOWS.filter(pl.col("label").is_null())
    assert report.figures["clean"] == 1
    assert report.figures["fpr"] == pytest.approx((benign["src_bytes"] <= 250).mean())
    assert report.families == {"dead": 48, "small": 144}


def test_grid(report):
    # One family passes the rule with 51 more bytes, the other with 111.
    for cell in report.grid:
        sent = cell.added.get("sent", 0)
        assert cell.recall == ((sent < 51) + (sent < 111)) / 2
        assert cell.severity == 1 - cell.recall
    assert {cell.impossible for cell in report.grid if cell.group == "1c"} == {0.5}
    assert report.figures["grid"] == pytest.approx(1 - 8 * 4.5 / 135)


def test_a_function_is_evaded_but_never_proven(report):
    assert report.figures["evaded"] == 1
    assert {(e.family, e.added["sent"]) for e in report.examples} == {("small", 51), ("dead", 111)}
    assert [point.not_evaded for point in report.budgets] == [1, 1, 1, 0.5, 0, 0, 0, 0]
    tight = audit_of("sent", lambda sent: sent <= 250, budget="IV").figures
    assert (tight["undecided"], tight["proven_within"], tight["proven"]) == (1, 0, 0)


def test_evading_flows_do_evade(report):
    evading = evading_flows(stoutflow.read_flows(FLOWS), report)
    assert set(evading.filter(label="malicious")["src_bytes"]) == {251}


def test_measured_attacks_describe_the_flows_again():
    by_port = audit_of("port", lambda port: port > 1024).figures
    assert (by_port["new_port"], by_port["jittered"], by_port["new_server"]) == (0, 1, 1)
    by_gap = audit_of("gap_before", lambda gap: (gap - 300).abs() < 0.1)
    assert by_gap.recalls["clean"].by_family["small"] > 0.95
    assert by_gap.figures["jittered"] < 0.05


def test_decoys_and_outbreaks_are_run_and_an_attacks_own_traces_show():
    alone = audit_of("company", lambda company: company == 0).figures
    assert (alone["decoys"], alone["outbreak"]) == (0, alone["clean"])
    rare = audit_of("server_clients", lambda clients: clients < 5).figures
    assert (rare["decoys"], rare["outbreak"], rare["proven_decoys"]) == (1, 0, 0)
    # Delay parts a page's requests, so this rule flags delayed browsing.
    delayed = audit_of("nearest_other", lambda seconds: seconds > 3).recalls
    assert delayed["jittered"].fpr_transformed > 3 * delayed["jittered"].fpr


def test_an_audit_claims_no_proof_against_ports_where_each_direction_is_logged_apart(tmp_path):
    (rules := tmp_path / "labels").write_text(f"malicious host={vendors.BEACON} port=4444")
    (log := tmp_path / "aws.log").write_text(vendors.aws(vendors.network(hosts=3)))
    figures = stoutflow.audit_model(office_model(), log, labels=rules).figures
    assert (figures["proven_decoys"], figures["proven_port"]) == (1, 0)


def test_features_alone_are_enough():
    rows = stoutflow.flow_features(FLOWS).filter(label="malicious")
    target = Target("rule", lambda f: f.with_columns(malicious=pl.col("sent") < 150, proven=False))
    alone = audit_features(target, rows.select("duration", "sent", "received", "packets"), rows)
    assert [alone.figures[name] for name in ("clean", "fpr", "jittered")] == [0.5, None, None]
    assert alone.recalls["clean"].overall == 0.25


def test_a_sample_keeps_clean_recall_and_small_families():
    flagged = np.random.default_rng(0).random(5020) < 0.3
    rows = pl.DataFrame({"family": ["big"] * 5000 + ["few"] * 20, "malicious": flagged})
    drawn = sample(rows.with_columns(proven=False).with_row_index(), 200, seed=1)
    assert (drawn.height, drawn.filter(family="few").height) == (200, 20)
    assert recall_of(drawn, pl.col("malicious")).by_family == pytest.approx(
        {"big": flagged[:5000].mean(), "few": flagged[5000:].mean()}
    )


def test_gates():
    assert Gate.parse("fpr > 0.7%").failure({"fpr": 0.007}) is None
    assert Gate.parse("fpr>=0.7%").failure({"fpr": 0.007})
    assert Gate.parse("fpr>0.1").failure({"fpr": None})
    for text in ("proven", "recal<0.5", "proven<60", "proven<nan", "proven=1"):
        with pytest.raises(InputError):
            Gate.parse(text)


def test_budgets():
    assert parse_budget("iii") == parse_budget("5, 8, 5") == parse_budget((5.0, 8, 5)) == (5, 8, 5)
    for budget in ("1,2", "-1,2,3", "1,2.5,3", "inf,1,1", "120,1,024,100"):
        with pytest.raises(InputError):
            parse_budget(budget)


def test_rounding_hides_neither_a_miss_nor_a_hit():
    assert [percent(x) for x in (0, 1e-5, 0.99999, 1)] == ["0.0%", "<0.1%", "99.9%", "100.0%"]
