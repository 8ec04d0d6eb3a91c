"""Training, scoring and auditing with ASNM features, on a synthetic capture."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import lightgbm
import numpy as np
import polars as pl
import pytest
from command import refusal
from command import stoutflow as run
from packets import T0, add_ethernet, build_pcap, build_tcp_session, build_udp

import stoutflow
from stoutflow.errors import InputError
from stoutflow.evade.techniques import TECHNIQUES
from stoutflow.features.asnm import Recording
from stoutflow.learn.calibrate import FOLDS
from stoutflow.learn.copies import obfuscated_copies, origins
from stoutflow.report.audit_files import write_audit_html

BAD = "203.0.113.9"


def capture(path, seed):
    """Downloads by six hosts, uploads to BAD by the same hosts, and one datagram to each."""
    chance, frames = np.random.default_rng(seed), []
    for number in range(90):
        sizes = chance.integers([100, 1500], [400, 6000])
        server = BAD if number % 5 == 0 else "198.51.100.1"
        messages = [b"x" * size for size in (sizes[::-1] if server == BAD else sizes)]
        client = f"10.0.0.{number % 6 + 1}"
        frames += build_tcp_session(
            20 * number, messages, client=client, server=server, sport=40000 + number
        )
    frames += add_ethernet(
        [(1801, build_udp("10.0.0.1", 9, ip, 53)) for ip in (BAD, "198.51.100.1")]
    )
    path.write_bytes(build_pcap(frames))
    return path


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asnm")
    rules, model = folder / "rules.txt", folder / "model.json"
    rules.write_text(f"malicious peer={BAD} family=upload\n")
    known, fresh = capture(folder / "known.pcap", 0), capture(folder / "fresh.pcap", 1)
    sizes, fit = [], lightgbm.train

    def counting(settings, data, trees):
        sizes.append(len(data.data))
        return fit(settings, data, trees)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lightgbm, "train", counting)
        stoutflow.train(known, labels=rules, recipe="asnm", fpr=0.05).save(model)
    return SimpleNamespace(rules=rules, model=model, known=known, fresh=fresh, sizes=sizes)


def test_a_fold_leaves_out_its_connections_with_all_their_copies(made):
    each = 1 + len(TECHNIQUES)
    assert made.sizes == [*[60 * each] * FOLDS, 90 * each]
    held_out = stoutflow.load_model(made.model).card.held_out
    assert held_out.false_positive_rate <= 0.05
    assert held_out.proven_recall is None


def test_scoring_a_pipe_keeps_the_flows_that_are_not_tcp(made, tmp_path):
    with made.fresh.open("rb") as pipe:
        done = run("score", made.model, "-", "-o", tmp_path / "scored.parquet", stdin=pipe)
    assert "2 flows not scored" in done.stderr
    table = pl.read_parquet(tmp_path / "scored.parquet")
    assert table.filter(~pl.col("scored"))["proto", "score", "malicious"].rows() == [
        ("udp", None, False)
    ] * 2  # fmt: skip
    flagged = table.filter("scored").group_by("dst_ip").agg(pl.mean("malicious")).sort("dst_ip")
    assert flagged["malicious"][0] < 0.15
    assert flagged["malicious"][1] == 1
    assert not table["proven"].any()


def test_scan_reports_the_models_evidence(made):
    report = stoutflow.scan(made.fresh, model=made.model)
    assert any("not scored" in warning for warning in report.input.warnings)
    assert len(report.hosts) == 6


def test_flow_logs_are_refused(made, tmp_path):
    log, out = tmp_path / "flows.csv", tmp_path / "out.csv"
    stoutflow.read_flows(made.fresh).write_csv(log)
    assert "a flow log will not do" in refusal("scan", log, "--model", made.model)
    assert "a flow log will not do" in refusal("train", log, "--recipe", "asnm", "-o", out)
    with pytest.raises(InputError, match="a flow log will not do"):
        stoutflow.audit_model(made.model, log, labels=made.rules)
    with pytest.raises(InputError, match="a flow table will not do"):
        stoutflow.score(made.model, stoutflow.read_flows(made.fresh))


def test_the_audit_measures_each_technique_and_claims_no_proof(made, tmp_path):
    page, file = tmp_path / "audit.html", tmp_path / "audit.json"
    options = ("--labels", made.rules, "--json", file, "--html", page)
    done = run("audit", made.model, made.fresh, *options)
    report = json.loads(file.read_text())
    assert [item["technique"] for item in report["techniques"]] == list(TECHNIQUES)
    assert all(item["recall"]["fpr"] is not None for item in report["techniques"])
    assert report["figures"]["clean"] == pytest.approx(18 / 19)  # the datagram is missed
    assert report["figures"]["obfuscated"] > 0.8
    assert report["figures"]["proven"] is report["figures"]["grid"] is None
    for text in (done.stdout, page.read_text()):
        assert "n: MTU 250" in text
        assert "nothing is proven" in text
        assert "135" not in text.replace("0.135", "").split("<body")[-1]


def test_the_rewrites_can_be_left_out(made, tmp_path):
    report = stoutflow.audit_model(made.model, made.fresh, labels=made.rules, obfuscate=False)
    assert (report.figures["obfuscated"], list(report.techniques)) == (None, [])
    write_audit_html(report, tmp_path / "audit.html")


def test_delayed_copies_keep_the_label_of_a_time_range(made, tmp_path):
    since, until = (datetime.fromtimestamp(T0 + at, UTC).isoformat() for at in (99.9, 100.1))
    rules = tmp_path / "rules.txt"
    rules.write_text(f"malicious since={since} until={until}\n")
    report = stoutflow.audit_model(lambda rows: rows["sent"] > 1500, made.fresh, labels=rules)
    assert report.families == {"malicious": 1}
    assert [item.recall.mean for item in report.techniques] == [1.0] * len(TECHNIQUES)
    assert report.grid
    write_audit_html(report, tmp_path / "audit.html")
    assert "b: delay 8 s" in (tmp_path / "audit.html").read_text()


def test_copies_are_traced_when_ports_are_used_again_within_the_delay(tmp_path):
    path = tmp_path / "again.pcap"
    path.write_bytes(
        build_pcap([frame for at in range(3) for frame in build_tcp_session(at, isn=9999 * at + 1)])
    )
    flows = Recording([path]).flows
    late = flows.with_columns(pl.col("start") + pl.duration(seconds=8))
    assert origins(late, flows).to_list() == [0, 1, 2]
    assert next(obfuscated_copies(Recording([path]), flows[1:], 0, "test")).origin.to_list() == [
        None, 0, 1
    ]  # fmt: skip
