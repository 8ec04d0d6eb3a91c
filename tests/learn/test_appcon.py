import json
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pytest
from apps import calls, chat, network
from command import stoutflow
from pydantic import ValidationError
from traffic import UNANSWERED, flow, table

from stoutflow import scan
from stoutflow.errors import InputError
from stoutflow.features.flow.basic import (
    APPCON_FEATURES,
    add_derived_sizes,
    compute_appcon_features,
)
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.networks import LocalNetworks
from stoutflow.learn.appcon.detector import AppCon
from stoutflow.learn.appcon.ensemble import (
    LEARNERS,
    MALICIOUS,
    fit_appcon,
    labelled_rows,
    mixed,
    split,
)
from stoutflow.learn.appcon.profiles import Recording, learn_profiles
from stoutflow.learn.modelfile import load_model
from stoutflow.learn.recipes import RECIPES
from stoutflow.learn.training import Job
from stoutflow.report.table import write_table

LOCAL = LocalNetworks.given("10.0.0.0/8")
PROFILES = learn_profiles(
    [Recording("chat", None, table(chat())), Recording("calls", None, table(calls()))]
)


def fit(flows, learner="dt", profiles=None, fpr=0.01):
    with TemporaryDirectory() as folder:
        if apps := profiles and Path(folder, "apps.json"):
            profiles.write(apps)
        return fit_appcon(Job(flows, LOCAL, fpr, 0, apps), learner)


def assess(detector, flows):
    return detector.decide(detector.describe(flows, NetworkPrevalence.of(flows, LOCAL)))


@pytest.fixture(scope="module")
def gated():
    return fit(network(1), profiles=PROFILES).detector


def test_the_twenty_features():
    flows = table(
        [
            flow(0, src_port=49152, state="CON", direction="<->", src_tos=0),
            flow(0, "198.51.100.1", "10.0.0.5", 1024, src_port=1023, proto="udp", **UNANSWERED),
        ]
    )
    features = add_derived_sizes(compute_appcon_features(flows, LOCAL))
    assert sorted(features.columns) == sorted(APPCON_FEATURES)
    assert features.width == 20
    shown = "src_local dst_local two_way state src_tos src_port_type dst_port_type bytes"
    assert features.select(shown.split()).rows() == [
        (True, False, True, "CON", 0, "dynamic", "well-known", 1600),
        (False, True, False, "unanswered", -1, "well-known", "registered", 132),
    ]


def test_sets_are_split_80_20_and_mixed_90_10():
    training, testing = split(labelled_rows(network(1), LOCAL), 0)
    assert dict(testing["family"].value_counts().rows()) == {None: 240, "irc": 12, "spam": 12}
    assert training.join(testing, on=APPCON_FEATURES).is_empty()
    examples = mixed(training.filter(family="irc"), training.filter(~MALICIOUS), 0)
    assert dict(examples["label"].value_counts().rows()) == {"malicious": 48, "benign": 432}


@pytest.mark.parametrize("learner", LEARNERS)
def test_each_learner_finds_new_flows_near_the_rate_asked(learner):
    assert f"appcon-{learner}" in RECIPES
    fitted = fit(network(1).filter(pl.col("family").ne_missing("spam")), learner)
    assert fitted.held_out.false_positive_rate <= 0.015
    new = network(5)
    verdicts = new.hstack(assess(fitted.detector, new))
    assert verdicts.filter(family="irc")["malicious"].mean() > 0.9
    assert verdicts.filter(label="benign")["malicious"].mean() < 0.03
    assert ((verdicts["score"] > 0.5) == verdicts["malicious"]).all()
    assert verdicts["conforming"].all()
    assert not verdicts["proven"].any()


def test_nonconforming_flows_are_reported_and_judged_on_their_merits(gated):
    assert {(member.family, member.application) for member in gated.members} == {
        (family, app) for family in ("irc", "spam") for app in (None, "chat", "calls")
    }
    rows = [*chat(1), *chat(1, dst_port=6667), *chat(1, src_bytes=5000)]
    flows = table([*rows, *chat(1, dst_port=25, duration=90.0)])
    verdicts = assess(gated, flows)
    assert verdicts["conforming"].to_list() == [True, True, False, False]
    assert verdicts["malicious"].to_list() == [False, True, False, True]
    assert "nearest is chat (passive): sent above" in verdicts["nonconformity"][2]
    assert gated.reasons(compute_appcon_features(flows[[1, 3]], LOCAL)).to_list() == [
        "resembles irc, among flows like chat's",
        "resembles spam",
    ]
    assert gated.decide(compute_appcon_features(flows.clear(), LOCAL)).is_empty()


def test_the_same_seed_gives_the_same_detector_and_unknown_flows_are_left_out(gated):
    unknown = table(chat(50, 9, dst_port=6667))
    assert (
        fit(pl.concat([network(1), unknown]), profiles=PROFILES).detector.model_dump()
        == gated.model_dump()
    )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda member: member["encoding"]["numbers"].pop(),
        lambda member: member["encoding"]["numbers"].__setitem__(0, "src_ip"),
        lambda member: member.update(application="mail"),
    ],
)
def test_a_member_that_does_not_fit_is_refused(gated, spoil):
    stored = json.loads(gated.model_dump_json())
    spoil(stored["members"][0])
    with pytest.raises(ValidationError):
        AppCon.model_validate(stored)


def test_training_that_cannot_work_says_why():
    flows = network(1)
    alone = pl.when(MALICIOUS).then(pl.int_range(pl.len()).cast(pl.String))
    with pytest.raises(InputError, match="120 families"):
        fit(flows.with_columns(family=alone))
    with pytest.raises(InputError, match="too few malicious"):
        fit(flows.head(1202))
    twins = flows.filter(MALICIOUS).head(12)
    twins = twins.with_columns(
        label=flows["label"][:12], family=None, src_ip=pl.format("10.0.9.{}", pl.int_range(12))
    )
    with pytest.raises(InputError, match="would flag nothing"):
        fit(pl.concat([flows, twins]), fpr=0.0025)


def test_train_with_apps_then_score(tmp_path):
    write_table(
        iter([network(1).filter(pl.col("family").ne_missing("spam"))]), tmp_path / "old.csv"
    )
    write_table(iter([network(5)]), tmp_path / "new.csv")
    PROFILES.write(tmp_path / "apps")
    options = ["--apps", "apps", "--recipe", "appcon-dt", "--fpr", "0.01"]
    stoutflow("train", "old.csv", "-o", "model", *options, cwd=tmp_path)
    stoutflow("score", "model", "new.csv", "-o", "scored.parquet", cwd=tmp_path)
    scored = pl.read_parquet(tmp_path / "scored.parquet")
    assert scored.height == 1320
    assert scored.filter(family="irc")["malicious"].all()
    assert scored.filter(family="spam")["nonconformity"].null_count() == 0
    assert not scored.filter(label="benign")["malicious"].any()
    report = scan(tmp_path / "new.csv", model=tmp_path / "model")
    misfits = f"{(~scored['conforming']).sum():,} flows fit no application"
    assert any(note.startswith(misfits) for note in report.notes)


def test_a_version_1_model_of_synthetic_flows_still_loads():
    detector = load_model(Path(__file__).parent / "stored" / "appcon-v1.json").detector
    flows = table([*chat(1), *chat(1, dst_port=6667), *chat(1, dst_port=25, duration=90.0)])
    verdicts = assess(detector, flows).select("malicious", "conforming")
    assert verdicts.rows() == [(False, True), (True, True), (True, False)]


def test_overlapping_families_share_one_false_positive_budget():
    benign = chat(3000, 1, hosts=9, label="benign")
    slow = [row for row in chat(300, 2, label="malicious", family="slow") if row["duration"] > 4]
    big = [row for row in chat(300, 3, label="malicious", family="big") if row["src_bytes"] > 1700]
    flows = table([*benign, *slow, *big]).with_columns(src_port=pl.lit(50000, pl.UInt16))
    fitted = fit(flows, "wide-deep", fpr=0.1)
    assert 0.09 < fitted.held_out.false_positive_rate <= 0.1
    new = table(chat(3000, 4, src_port=50000))
    assert 0.04 < assess(fitted.detector, new)["malicious"].mean() < 0.16
