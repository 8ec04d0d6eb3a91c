import json
from pathlib import Path

import polars as pl
import pytest
from apps import calls, chat
from command import refusal, stoutflow
from outbreak import infected_office
from traffic import flow, table

from stoutflow import train
from stoutflow.errors import InputError
from stoutflow.execution.flows import open_flows
from stoutflow.features.flow.basic import add_derived_sizes, select_raw_sizes
from stoutflow.learn.appcon.profiles import (
    Recording,
    admits,
    learn_profiles,
    load_profiles,
    nonconformities,
)
from stoutflow.learn.appcon.sites import site_recordings
from stoutflow.read.options import ReadOptions
from stoutflow.report.table import write_table

VERSION_1 = Path(__file__).parent / "stored" / "profiles-v1.json"  # of synthetic flows


def sizes(flows):
    return add_derived_sizes(flows.select("proto", *select_raw_sizes()))


def test_the_papers_example_of_two_ranges_with_a_gap():
    def lasting(*seconds):
        return table([flow(0, duration=float(each)) for each in seconds])

    profiles = learn_profiles(
        [Recording("a", None, lasting(1, 5)), Recording("b", None, lasting(10, 30))]
    )
    probes = sizes(lasting(0.9, 1, 5, 5.1, 10, 30, 31))
    verdicts = probes.select(a=admits(profiles, "a"), any=admits(profiles))
    assert verdicts["a"].arg_true().to_list() == [1, 2]
    assert verdicts["any"].arg_true().to_list() == [1, 2, 4, 5]
    why = nonconformities(profiles, probes)
    assert why.is_null().to_list() == verdicts["any"].to_list()
    assert why[0] == "fits no profile; nearest is a (passive): duration below 1"


def test_busy_minutes_are_active_unless_the_use_is_given():
    flows = table([*chat(10), *calls(4)])
    split = learn_profiles([Recording("app", None, flows)]).envelopes
    assert [(e.use, e.flows, e.protocols) for e in split] == [
        ("active", 8, ["tcp", "udp"]),
        ("passive", 6, ["tcp"]),
    ]
    (given,) = learn_profiles([Recording("app", "passive", flows)]).envelopes
    assert (given.use, given.flows) == ("passive", 14)
    assert given.ranges["duration"] == (flows["duration"].min(), flows["duration"].max())


def test_version_1_still_loads_and_gates():
    profiles = load_profiles(VERSION_1)
    assert profiles.applications == ["calls", "chat"]
    probes = sizes(table([*chat(1), *calls(1), *chat(1, proto="udp"), *chat(1, duration=7.0)]))
    assert probes.select(admits(profiles)).to_series().to_list() == [True, True, False, False]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.update(version=2), "needs a newer stoutflow"),
        (lambda file: file.update(format="stoutflow-model"), "not a stoutflow profiles file"),
        (lambda file: file["envelopes"].clear(), "damaged"),
        (lambda file: file["envelopes"][0]["ranges"].pop("sent"), "ranges must be"),
        (lambda file: file["envelopes"][0]["ranges"]["duration"].reverse(), "reversed"),
    ],
)
def test_bad_files_are_refused(tmp_path, spoil, cause):
    file = json.loads(VERSION_1.read_text())
    spoil(file)
    (tmp_path / "bad").write_text(json.dumps(file))
    with pytest.raises(InputError, match=cause):
        load_profiles(tmp_path / "bad")


def test_the_command(tmp_path):
    idle, busy = tmp_path / "a=b.csv", tmp_path / "busy.csv"
    write_table(iter([table(chat())]), idle)
    write_table(iter([table(calls())]), busy)
    done = stoutflow("profile", f"chat:passive={idle}", f"calls={busy}", "-o", tmp_path / "apps")
    assert "calls (active): 100 flows" in done.stdout
    assert load_profiles(tmp_path / "apps") == load_profiles(VERSION_1)
    assert "NAME=INPUT" in refusal("profile", f"chat:idle={idle}", "-o", tmp_path / "other")
    before = idle.read_bytes()
    refusal("profile", f"chat={idle}", "-o", idle)
    assert idle.read_bytes() == before


def test_envelopes_from_ordinary_logs_and_a_gate_too_wide(tmp_path):
    """A log with no names has one application for each service, and the spam port is none."""
    write_table([infected_office()], log := tmp_path / "log.csv")
    stoutflow("profile", "--by-site", log, "-o", apps := tmp_path / "apps")
    assert load_profiles(apps).applications == ["tcp/443"]
    beacons = infected_office().filter(pl.col("family").ne_missing("spam"))
    beacons = beacons.with_columns(
        pl.when(pl.col("family") == "beacon").then(size).otherwise(name).alias(name)
        for name, size in {"src_bytes": 2000, "dst_bytes": 9000, "duration": 3.0}.items()
    )
    card = train(beacons, apps=apps, recipe="appcon-dt", fpr=0.02).card
    assert card.profiles[0].endswith("100% of malicious")
    assert card.cautions[0].startswith("Too wide")


def test_envelopes_by_site_of_a_real_capture(data):
    with open_flows(data / "field/windows-a", ReadOptions(names=True)) as store:
        sites = [recording.application for recording in site_recordings(store)]
    assert "microsoft.com" in sites


def test_a_real_recording_conforms_to_its_own_stored_profile(data, tmp_path):
    with open_flows(data / "exports/teams/nfstream.csv", ReadOptions()) as store:
        flows = store.collect()
    learn_profiles([Recording("teams", None, flows)]).write(tmp_path / "apps")
    gate = admits(load_profiles(tmp_path / "apps"))
    assert sizes(flows).filter(gate).height == flows.height > 50
    assert sizes(flows.with_columns(pl.col("duration") + 3600)).filter(gate).is_empty()


def test_a_protocol_typed_into_the_file_may_have_capitals_and_spaces(tmp_path):
    text = VERSION_1.read_text().replace('"tcp"', '" TCP "').replace('"udp"', '" Udp"')
    assert text != VERSION_1.read_text()
    (path := tmp_path / "apps.json").write_text(text)
    assert load_profiles(path) == load_profiles(VERSION_1)
