import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from command import refusal
from command import stoutflow as run
from outbreak import infected_office, office_model
from polars.testing import assert_frame_equal
from traffic import UNANSWERED, beats, browsing, flow, office, table

import stoutflow
from stoutflow import InputError
from stoutflow.execution.flows import FlowDataset, open_flows, sort_flows_by_time
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.calibrate import conversation_threshold, held_out_folds, threshold_for
from stoutflow.learn.card import card_lines
from stoutflow.learn.labels import Labeller
from stoutflow.learn.training import Job
from stoutflow.read.options import ReadOptions
from stoutflow.report.table import write_table
from stoutflow.run.labelled import sample_flows
from stoutflow.run.score import map_scored_partitions, score_by_time_range
from stoutflow.run.train import unlabel_suspect_flows

MALICIOUS = pl.col("label").eq_missing("malicious")
FORMAT_1 = Path(__file__).parent / "stored/model-1.json"
LOCAL = LocalNetworks.given(["10.0.0.0/8"])


def test_other_hosts_are_found_with_reasons_at_about_the_rate_asked():
    scores = stoutflow.score(office_model(), infected_office(seed=1))
    assert scores.filter(MALICIOUS)["proven"].mean() > 0.9
    assert scores.filter(~MALICIOUS)["malicious"].mean() < 0.006
    assert (scores["reasons"].is_not_null() == scores["malicious"]).all()
    assert not scores["reasons"].str.contains("tcp:|local client|local server").any()
    assert ((scores["score"] > 0.5) == scores["malicious"]).all()
    assert office_model().card.held_out.false_positive_rate <= 0.004


def test_same_input_and_seed_give_the_same_file_whatever_the_order_of_rows():
    again = stoutflow.train(infected_office().reverse(), fpr=0.002)
    assert again.model_dump_json() == office_model().model_dump_json()


def test_scores_do_not_depend_on_addresses_source_ports_or_the_date():
    flows = infected_office(seed=1)
    moved = flows.with_columns(
        pl.col("src_ip").str.replace("10.0.0.", "10.9.9.", literal=True),
        pl.col("start") + pl.duration(days=400),
        src_port=pl.col("src_port") - 1000,
    )
    before, after = (stoutflow.score(office_model(), f)["malicious"] for f in (flows, moved))
    assert before.equals(after)


def test_scoring_by_partition_equals_scoring_at_once():
    flows = infected_office(seed=1)
    with FlowDataset(ReadOptions(), partition_rows=500) as dataset:
        dataset.read(flows)
        partitioned = pl.concat(
            dataset.sort_by_time(
                map_scored_partitions(dataset, office_model().detector, pl.DataFrame)
            )
        )
    assert_frame_equal(partitioned, sort_flows_by_time(stoutflow.score(office_model(), flows)))


@pytest.mark.parametrize("stored", [False, True])
def test_scoring_by_time_range_equals_scoring_at_once(stored):
    model = stoutflow.load_model(FORMAT_1) if stored else office_model()
    flows = infected_office(seed=1)
    flows = pl.concat([flows, flows.with_columns(pl.col("start") + pl.duration(hours=4))])
    scores = (
        sort_flows_by_time(
            score_by_time_range(
                flows, model.detector, NetworkPrevalence.of(flows, LOCAL), max_count
            )
        )
        for max_count in (1000, 10**6)
    )
    assert_frame_equal(*scores)


def test_a_verdict_is_final_once_its_window_has_closed():
    flows = infected_office(seed=1)
    hour = pl.col("start").dt.hour()
    early, whole = (stoutflow.score(office_model(), f) for f in (flows.filter(hour < 11), flows))
    assert_frame_equal(early.filter(hour < 10), whole.filter(hour < 10))


@pytest.mark.parametrize(("name", "cut", "sign"), [("sent", 800.0, 1), ("failed", 0.5, -1)])
def test_a_floor_that_padding_can_lower_proves_nothing(tmp_path, name, cut, sign):
    data = json.loads(office_model().model_dump_json())
    data["detector"]["floor"] |= {"features": [name], "threshold": 0.0}
    data["detector"]["floor"]["trees"] |= {
        **{"width": 1, "roots": [0], "feature": [0, -1, -1], "threshold": [cut, 0.0, 0.0]},
        **{"left": [1, -1, -1], "right": [2, -1, -1], "value": [0.0, sign, -sign]},
    }
    data["detector"] |= {"presence": None, "service": None, "solitary": None}
    data["detector"] |= {"sharp": data["detector"]["floor"]}
    (tmp_path / "model").write_text(json.dumps(data))
    scores = stoutflow.score(tmp_path / "model", infected_office())
    assert scores["malicious"].any()
    assert not scores["proven"].any()


def test_scan_gains_the_models_evidence_but_a_busy_clean_host_does_not():
    busy = table([row for seed in range(60) for row in browsing("10.0.0.99", seed=seed)])
    report = stoutflow.scan(pl.concat([infected_office(seed=1), busy]), model=office_model())
    blamed = {h.ip for h in report.hosts for item in h.evidence if item.signal == "model"}
    assert blamed == {f"10.0.0.{n}" for n in range(7, 13)}


def test_the_stored_model_of_format_1_still_opens_and_detects():
    scores = stoutflow.score(FORMAT_1, infected_office(seed=1))
    assert scores.filter(MALICIOUS)["malicious"].mean() > 0.9
    # It knows spam partly by its failures, which bare ACKs hide.
    proven = dict(scores.filter(MALICIOUS).group_by("family").agg(pl.mean("proven")).rows())
    assert proven["beacon"] > 0.9 > proven["spam"]
    assert scores.filter(~MALICIOUS)["malicious"].mean() < 0.01
    whole = json.loads(stoutflow.load_model(FORMAT_1).model_dump_json())
    assert json.loads(FORMAT_1.read_text())["card"].items() <= whole["card"].items()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: pickle.dumps({"a": 1}), "not a stoutflow model"),
        (lambda text: b"", "not a stoutflow model"),
        (lambda text: text[:5000].encode(), "damaged"),
        (lambda text: text.replace('"version":2', '"version":9').encode(), "newer stoutflow"),
        (lambda text: text.replace('"left":[1,', '"left":[0,').encode(), "damaged.*trees"),
        (lambda text: text.replace('"span"', '"src_ip"').encode(), "damaged.*features"),
        (lambda text: text.replace('"pane":3600', '"pane":0').encode(), "damaged.*pane"),
    ],
)
def test_a_damaged_or_foreign_model_is_named(tmp_path, spoil, cause):
    (tmp_path / "model").write_bytes(spoil(office_model().model_dump_json()))
    with pytest.raises(InputError, match=cause):
        stoutflow.load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "fpr", "cause"),
    [
        (lambda flows: flows.filter(MALICIOUS), 0.01, "needs benign"),
        (
            lambda flows: flows.filter(~MALICIOUS).with_columns(dst_ip=pl.lit("10.1.1.1")),
            0.01,
            "--labels",
        ),
        (lambda flows: flows, 0.00001, "too few to calibrate"),
        (lambda flows: flows, 5, "between 0 and 1"),
        (lambda flows: flows.drop("dst_bytes"), 0.01, "dst_bytes"),
    ],
)
def test_training_that_cannot_work_says_why(change, fpr, cause):
    with pytest.raises(InputError, match=cause):
        stoutflow.train(change(infected_office()), fpr=fpr)


def test_thresholds_never_exceed_the_rate_even_with_ties():
    scores = np.repeat(np.arange(100.0), 10)
    for rate in (0.001, 0.015, 0.02, 0.5):
        assert (scores > threshold_for(scores, rate)).mean() == pytest.approx(rate // 0.00999 / 100)


def test_one_busy_conversation_or_host_cannot_set_the_threshold():
    hosts = [f"10.0.0.{n % 50}" for n in range(10_000)]
    quiet = pl.DataFrame({"src_ip": hosts, "dst_ip": map(str, range(10_000))})
    scores = np.linspace(0, 1, 10_000)
    assert (scores > conversation_threshold(quiet, scores, 0.01)).sum() in (100, 101)
    busy = pl.concat([quiet, quiet.head(2000).with_columns(src_ip=pl.lit("busy"))])
    one_server = busy.with_columns(
        dst_ip=pl.when(src_ip="busy").then(pl.lit("one")).otherwise("dst_ip")
    )
    assert 0.98 < conversation_threshold(one_server, np.append(scores, [9.0] * 2000), 0.01) < 1
    # One that lies just inside the allowance is not worth twenty times the rate.
    assert conversation_threshold(one_server, np.append(scores, [0.993] * 2000), 0.01) == 0.993
    # A host is excused until the whole rate would be twice what was asked.
    for alarms, excused in ((130, True), (2000, False)):
        both = np.concatenate([scores, [9.0] * alarms, [0.0] * (2000 - alarms)])
        assert (
            conversation_threshold(busy, both, 0.01) == pytest.approx(0.99, abs=1e-3)
        ) == excused


def test_with_no_labels_it_learns_from_implants_and_leaves_out_what_scan_rates_high():
    beacon = table([flow(at, "10.0.0.3", "203.0.113.77", 4444) for at in beats(60)])
    model = stoutflow.train(pl.concat([table(office()), beacon]), fpr=0.002)
    card = "\n".join(card_lines(model.card))
    assert "240 flows left out, because `scan` rates them high" in card
    assert "synthetic infections" in card and "learned as normal" in card
    assert model.card.malicious == {} and model.card.held_out.recall is None
    scores = stoutflow.score(model, infected_office(seed=1))
    assert scores.filter(family="beacon")["proven"].mean() > 0.9
    assert scores.filter(~MALICIOUS)["malicious"].mean() < 0.006


def test_a_benign_rule_overrules_the_scan(tmp_path):
    polls = (flow(at, f"10.0.0.{n}", f"203.0.{n}.77", 4444) for n in (3, 4) for at in beats(60))
    (rules := tmp_path / "labels").write_text("benign host=10.0.0.3")
    with open_flows(table([*office(), *polls]), ReadOptions()) as dataset:
        labeller = Labeller.read(rules)
        flows, _ = unlabel_suspect_flows(labeller.apply(dataset.collect()), dataset, labeller.rules)
    assert flows.filter(pl.col("label").is_null())["dst_ip"].unique().to_list() == ["203.0.4.77"]


def test_beaconing_faster_does_not_hide_a_channel():
    fast = [flow(at, "10.0.0.3", "100.7.7.7") for at in beats(5, jitter=0.1)]
    scores = stoutflow.score(office_model(), table([*office(seed=1), *fast]))
    assert scores.filter(dst_ip="100.7.7.7")["malicious"].mean() > 0.9


def test_only_flows_to_other_servers_keep_a_connection_company():
    """A lookup is the implant's own doing, and a retry is no new connection."""
    rows = [flow(at, dst="100.7.7.7") for at in range(0, 800, 100)]
    rows += [flow(1, dst="100.8.8.8"), flow(102, dst="100.8.8.8"), flow(203, dst="100.8.8.8")]
    rows += [flow(299, dst="10.0.0.53", port=53, proto="udp"), flow(400, src="10.0.0.6")]
    rows += [flow(at, dst="100.9.9.9", src_port=40000, **UNANSWERED) for at in (490, 500)]
    features = compute_flow_features(table(rows), NetworkPrevalence.of(table(rows), LOCAL))
    assert features["solitary"][0] == 6 / 8


def test_a_flow_without_sizes_is_neither_unanswered_nor_of_a_repeated_size():
    unknown = {"src_bytes": None, "dst_bytes": None, "outcome": "unknown"}
    flows = table([flow(0, **UNANSWERED), *(flow(at, **unknown) for at in (100, 200, 300))])
    features = compute_flow_features(flows, NetworkPrevalence.of(flows, LOCAL))
    assert features.select("silent", "sent_repeats").row(0) == (0.25, 0)


def test_a_scan_leaves_out_a_model_that_cannot_judge_its_input():
    flows = infected_office(seed=1).with_columns(src_bytes=None, dst_bytes=None)
    report = stoutflow.scan(flows, model=office_model())
    assert "model" not in {item.signal for host in report.hosts for item in host.evidence}
    assert any(note.startswith("The model was not used") for note in report.notes)


def test_a_sample_keeps_the_incidents_and_gives_its_flows_their_true_features():
    flows = infected_office().with_columns(
        start=pl.col("start") + pl.duration(hours=2), origin_id=pl.int_range(pl.len()).cast(str)
    )
    with open_flows(flows, ReadOptions()) as dataset:
        sampled, whole = (
            sample_flows(dataset, Labeller(), 0, max_count=max_count) for max_count in (4900, 10**6)
        )
    assert sampled.flows.filter(MALICIOUS).height == 600
    assert sampled.flows["label"].count() < 3800 and "seeded sample" in sampled.notes[0]
    part, full = (
        compute_flow_features(
            s.flows, Job(s.flows, LOCAL, 0.01, 0, others=s.excluded_observations).crowd()
        ).hstack(s.flows.select("origin_id", "label"))
        for s in (sampled, whole)
    )
    part = part.drop_nulls("label")
    assert_frame_equal(part, full.filter(pl.col("origin_id").is_in(part["origin_id"].implode())))


def test_folds_fall_back_from_hosts_to_conversations_to_times_to_chance():
    def method(rows):
        return held_out_folds(Labeller().apply(table(rows)), LOCAL, 0).method

    flows = Labeller().apply(table(office(12)))
    folds = held_out_folds(flows, LOCAL, 0)
    assert flows.with_columns(fold=folds.fold).select("src_ip", "fold").n_unique() == 12
    assert method(browsing("10.0.0.1")).endswith("by conversation")
    assert method([flow(n) for n in range(30)]).endswith("by time")
    assert method([flow(0, src_port=n) for n in range(30)]).endswith("at random")


def test_label_rules_from_the_command_line(tmp_path):
    log, rules, model = tmp_path / "flows.csv", tmp_path / "labels.txt", tmp_path / "model"
    write_table([infected_office().with_columns(label=None, family=None)], log)
    rules.write_text(
        "malicious host=10.0.0.0/29 port=tcp/25 family=spam\n"
        "unknown host=10.0.0.2 since=2024-05-17T09:00 port=25  # cleaned by then?\n"
        "benign peer=203.0.99.99\n"
    )
    done = run("train", log, "--labels", rules, "--recipe", "logistic", "--fpr", 0.01, "-o", model)
    assert "300 flows matched: malicious" in done.stderr
    assert "28 flows matched: unknown" in done.stderr
    assert "0 flows matched: benign" in done.stderr
    assert "counted as benign background" in done.stderr
    card = stoutflow.load_model(model).card
    assert (card.malicious, card.rules[-1]) == ({"spam": 272}, "benign peer=203.0.99.99")
    run("score", model, log, "-o", tmp_path / "scores.csv")
    assert pl.read_csv(tmp_path / "scores.csv").filter(dst_port=25)["malicious"].all()
    rules.write_text("malicous host=10.0.0.1\n")
    assert "did you mean malicious" in refusal("train", log, "--labels", rules, "-o", model)
