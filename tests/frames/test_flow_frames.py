"""A flow frame gets the same verdicts as the equivalent file, in any representation."""

import ipaddress
import pickle
import random
import subprocess
import sys
import warnings
from datetime import timedelta
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from outbreak import infected_office, office_model
from polars.testing import assert_frame_equal

import stoutflow
from stoutflow import InputError, InputWarning
from stoutflow.report.table import write_table

TIME_ZONE = "America/New_York"
START = pl.col("start")
COLUMN_ALIASES = {
    "start": ["ts", "timestamp", "Start Time", "first_seen"],
    "duration": ["dur", "Duration"],
    "src_ip": ["srcip", "Source IP", "src"],
    "dst_ip": ["dstip", "Destination IP", "dst_addr"],
    "src_port": ["sport", "Source Port"],
    "dst_port": ["dport", "Destination Port", "DstPort"],
    "proto": ["protocol", "Proto"],
    "src_bytes": ["bytes_out", "sbytes"],
    "dst_bytes": ["bytes_in", "dbytes"],
    "src_packets": ["spkts"],
    "dst_packets": ["dpkts"],
}
TIMES = [
    START,
    START.dt.epoch("us") / 1e6,
    START.dt.epoch("us"),
    START.dt.epoch("ns"),
    START.dt.epoch("us") / 1e3,
    START.dt.cast_time_unit("ns").dt.convert_time_zone("Asia/Tokyo"),
    START.dt.to_string("%Y-%m-%dT%H:%M:%S%.6f%:z"),
    START.dt.convert_time_zone(TIME_ZONE).dt.replace_time_zone(None),
    START.dt.convert_time_zone(TIME_ZONE).dt.to_string("%Y-%m-%d %H:%M:%S%.6f"),
]
MICROS = (pl.col("duration") * 1e6).round().cast(pl.Int64)
PROTOCOLS = [
    pl.col("proto"),
    pl.col("proto").str.to_uppercase().cast(pl.Categorical),
    pl.col("proto").replace_strict({"tcp": 6, "udp": 17}),
    pl.col("proto").replace_strict({"tcp": 6.0, "udp": 17.0}),
]


@cache
def build_native_flows():
    rows = infected_office(1).sort("start", "src_ip", "src_port", "dst_ip")
    hours = rows.filter(START.min() + timedelta(hours=1.5) > START)
    return hours.with_columns(duration=MICROS / 1e6)


def build_generic_flows():
    """Return the flows without the columns that only the native table has."""
    return build_native_flows().select(*COLUMN_ALIASES)


@pytest.fixture(scope="module")
def file_scores(tmp_path_factory):
    """Scores of the native and the generic file, in the order of `build_native_flows`."""
    directory, scores_by_source = tmp_path_factory.mktemp("file_scores"), {}
    key = ["start", "src_ip", "src_port", "dst_ip"]
    for name, rows in (("own", build_native_flows()), ("plain", build_generic_flows())):
        write_table([rows], path := directory / f"{name}.csv")
        scores = stoutflow.score(office_model(), path)
        assert scores["start"].is_sorted()
        assert 0 < scores["malicious"].sum() < scores.height / 2
        scores_by_source[name] = rows.select(key).join(
            scores, on=key, how="left", maintain_order="left"
        )
    return scores_by_source


def randomize_frame(rows, rng):
    """Return `rows` with random names, units, order and library; `columns=`; and if ambiguous."""
    names = {name: rng.choice([name, *others]) for name, others in COLUMN_ALIASES.items()}
    columns = {}
    if rng.random() < 0.3:
        key = rng.choice(["start", "dst_port", "dst_ip", "src_bytes"])
        names[key] = "custom"
        columns = {key: "custom"} if rng.random() < 0.6 else {}
    duration = rng.choice(["seconds", "timedelta", "named", "configured", "ambiguous"])
    durations = {"seconds": pl.col("duration"), "timedelta": MICROS.cast(pl.Duration("us"))}
    if duration == "named":
        names["duration"] = "duration_us"
    elif duration == "configured":
        columns["duration_unit"] = "us"
    rows = rows.with_row_index("row_id").with_columns(
        pl.col("src_port", "dst_port", "src_bytes").cast(rng.choice([pl.Int64, pl.Float64, str])),
        start=rng.choice(TIMES),
        duration=durations.get(duration, MICROS),
        proto=rng.choice(PROTOCOLS),
    )
    rows = rows.rename(names).sample(fraction=1, shuffle=True, seed=rng.randrange(99))
    rows = rows.select(rng.sample(rows.columns, rows.width))
    ambiguous = duration == "ambiguous" or "custom" in set(names.values()) - set(columns.values())
    library = rng.choice(["polars", "lazy", "pandas", "nullable", "arrow", "objects"])
    if library in ("polars", "lazy"):
        return rows.lazy() if library == "lazy" else rows, columns, ambiguous
    frame = rows.to_pandas(use_pyarrow_extension_array=library == "arrow")
    if library in ("nullable", "objects"):
        frame = frame.convert_dtypes() if library == "nullable" else frame.astype(object)
    index = rng.choice(["repeated", "time", "pair", "plain"])
    if index == "repeated":
        frame.index = np.arange(len(frame)) % 7
    elif index != "plain":
        frame = frame.set_index(names["start"] if index == "time" else [names["src_ip"], "row_id"])
    return frame, columns, ambiguous


@pytest.mark.parametrize("seed", range(48))
def test_scores_are_independent_of_order_index_library_names_and_units(file_scores, seed):
    rng, source = random.Random(seed), ["own", "plain"][seed % 2]
    frame, columns, ambiguous = randomize_frame(
        build_native_flows() if source == "own" else build_generic_flows(), rng
    )
    if ambiguous:
        with pytest.raises(InputError, match=r"duration_unit|start|dst_port|dst_ip|src_bytes"):
            stoutflow.score(office_model(), frame, tz=TIME_ZONE, columns=columns)
        return
    with warnings.catch_warnings(action="error", category=InputWarning):
        scores = stoutflow.score(office_model(), frame, tz=TIME_ZONE, columns=columns)
    assert type(scores) is type(frame)
    if isinstance(frame, pd.DataFrame):
        pd.testing.assert_frame_equal(scores[frame.columns], frame)
        scores = scores.reset_index()
    else:
        scores = scores.lazy().collect()
        assert_frame_equal(scores[:, :-5], frame.lazy().collect())
    expected = file_scores[source][np.array(scores["row_id"], int)]
    for name in ("score", "malicious", "proven"):
        assert list(scores[name]) == expected[name].to_list()


def test_units_are_read_to_the_microsecond():
    for seed in range(12):
        frame, columns, ambiguous = randomize_frame(
            build_native_flows().head(200), random.Random(seed)
        )
        if not ambiguous:
            actual = stoutflow.read_flows(frame, tz=TIME_ZONE, columns=columns)
            actual = actual.collect() if isinstance(actual, pl.LazyFrame) else actual
            assert sorted(actual["start"]) == build_native_flows()["start"].head(200).to_list()
            assert sum(actual["duration"]) == pytest.approx(
                build_native_flows()["duration"].head(200).sum()
            )
            assert sorted(actual["dst_port"]) == sorted(build_native_flows()["dst_port"].head(200))
            assert set(actual["proto"]) <= {"tcp", "udp"}


def test_each_record_gets_the_verdict_of_its_flow(file_scores):
    """Requests and replies are separate rows, and some rows are duplicated."""
    bidirectional = build_generic_flows().with_row_index("row_id")
    requests = bidirectional.drop("dst_bytes", "dst_packets")
    replies = bidirectional.select(
        "row_id",
        "start",
        "duration",
        "proto",
        src_ip="dst_ip",
        dst_ip="src_ip",
        src_port="dst_port",
        dst_port="src_port",
        src_bytes="dst_bytes",
        src_packets="dst_packets",
    ).filter(pl.col("src_bytes") > 0)
    records = pl.concat([requests, replies.select(requests.columns), requests.gather_every(9)])
    records = records.sample(fraction=1, shuffle=True, seed=0)
    scores = stoutflow.score(office_model(), records)
    assert scores["score"].equals(file_scores["plain"]["score"].gather(records["row_id"]))
    features = stoutflow.flow_features(records)
    expected = stoutflow.flow_features(bidirectional)
    assert_frame_equal(features, expected[records["row_id"]])
    assert sorted(stoutflow.read_flows(records)["row_id"]) == bidirectional["row_id"].to_list()


def test_features_keep_the_index_and_the_users_columns():
    frame = (
        build_native_flows().to_pandas().assign(note="x", period=3).sample(frac=1, random_state=0)
    )
    frame = pd.concat([frame, frame.head(3)])
    with pytest.warns(InputWarning, match=r"period comes back as period\.1"):
        rows = stoutflow.flow_features(frame)
    assert rows.index.equals(frame.index)
    assert list(rows.columns[:3]) == ["note", "period.1", "duration"]
    assert (rows["sent"] == frame["src_bytes"]).all()
    assert (rows["label"] == "malicious").equals(frame["label"] == "malicious")


def test_malformed_row_keeps_its_index_and_warns():
    frame = build_generic_flows().head(50).to_pandas()
    frame["src_ip"] = frame["src_ip"].map(ipaddress.ip_address)
    frame.loc[7, "dst_ip"] = "printer"
    with pytest.warns(InputWarning, match=r"1 record: bad address \(the frame:8\)") as caught:
        scores = stoutflow.score(office_model(), frame)
    assert caught[0].filename == __file__
    assert scores["malicious"].isna().tolist() == [row == 7 for row in range(50)]


@pytest.mark.parametrize(
    ("transform", "keywords", "cause"),
    [
        (lambda f: f.with_columns(src_bytes=pl.lit("many")), {}, "'many'.* in src_bytes"),
        (lambda f: f.with_columns(START.dt.epoch("s").cast(pl.Float32)), {}, "start is in 32-bit"),
        (lambda f: f, {"columns": {"start": "when"}}, "no column 'when', which columns= names"),
        (lambda f: f, {"tz": "Mars/Olympus"}, "Mars"),
        (lambda f: f.clear(), {}, "no rows"),
        (lambda f: f.to_numpy(), {}, "cannot read a ndarray"),
        (lambda f: [f, f], {}, "one pandas or Polars frame"),
        (lambda f: f.to_pandas()[["start", "start"]], {}, "several columns called start"),
    ],
)
def test_invalid_input_is_rejected(transform, keywords, cause):
    with pytest.raises(InputError, match=cause):
        stoutflow.score(office_model(), transform(build_generic_flows().head(20)), **keywords)


def test_flows_without_sizes_are_scanned_but_not_modelled():
    without_sizes = build_native_flows().select(
        "start", "src_ip", "src_port", "dst_ip", "dst_port", "proto", "label"
    )
    model = office_model()
    for call in (
        lambda: stoutflow.train(without_sizes, fpr=0.01),
        lambda: stoutflow.score(model, without_sizes),
        lambda: stoutflow.audit_model(model, without_sizes),
        lambda: stoutflow.compare_recipes(without_sizes),
    ):
        with pytest.raises(InputError, match="most flows have no src_bytes or dst_bytes"):
            call()
    assert any("src_bytes" in note for note in stoutflow.scan(without_sizes, model=model).notes)


def test_column_populated_only_in_training_causes_a_warning():
    with pytest.warns(InputWarning, match="but not in training: duration"):
        stoutflow.score(office_model(), build_generic_flows().drop("duration"))


@pytest.mark.parametrize(
    ("benign", "malicious", "family"),
    [
        ("normal", "attack", None),
        ("0", "1", None),
        ("False", "True", None),
        ("BENIGN", "DoS", "DoS"),
    ],
)
def test_label_synonyms_retain_every_flow(tmp_path, benign, malicious, family):
    labels = pl.Series("label", [benign, malicious, None] * 4)
    for rows in (build_native_flows().drop("family"), build_generic_flows()):
        rows.head(12).with_columns(labels).write_csv(path := tmp_path / "flows.csv")
        actual = stoutflow.read_flows(path)
        assert actual["label"].to_list() == ["benign", "malicious", None] * 4
        assert actual["family"][1] == family


def test_ambiguous_labels_are_retained_with_a_warning():
    labels = pl.when(label="malicious").then(pl.lit("blocked")).otherwise(pl.lit("allowed"))
    rows = build_generic_flows().with_columns(build_native_flows().select(label=labels))
    with pytest.warns(InputWarning, match="cannot tell which of label's values"):
        assert stoutflow.read_flows(rows).height == rows.height
    with pytest.raises(InputError, match=r"give benign = .* in columns="):
        stoutflow.train(rows)
    configured = stoutflow.flow_features(rows, columns={"benign": "allowed"})
    assert (configured["label"] == "malicious").equals(rows["label"] == "blocked")
    assert set(stoutflow.flow_features(rows, columns={"label": "none"})["label"]) == {"benign"}


def test_a_quoted_line_break_is_part_of_its_row(tmp_path):
    rows = (
        build_native_flows()
        .head(5)
        .with_columns(note=pl.Series(['a,\n\n"b"\nc', "d", "e\n", "\nf", "g"]))
    )
    rows.write_csv(path := tmp_path / "flows.csv")
    assert stoutflow.read_flows(path)["start"].equals(rows["start"])
    path.write_text(path.read_text().replace(",d\n", ',"d\n').replace('"e\n"', "e"))
    with pytest.warns(InputWarning, match="Skipped 1 record: wrong number of fields"):
        assert stoutflow.read_flows(path).height == 4


def test_pandas_is_optional_and_needs_no_pyarrow(tmp_path):
    build_generic_flows().head(50).write_csv(path := tmp_path / "flows.csv")
    program = f"""
import sys
sys.modules["pyarrow"] = None
import stoutflow
stoutflow.scan({str(path)!r})
stoutflow.scan(stoutflow.read_flows({str(path)!r}).lazy())
assert not {{"pandas", "numba", "sklearn", "lightgbm"}} & set(sys.modules)
import pandas
frame = pandas.read_csv({str(path)!r}, parse_dates=["start"]).astype({{"proto": "category"}})
flows = stoutflow.read_flows(frame.convert_dtypes())
assert list(flows["start"]) == list(frame["start"])
assert list(flows["dst_ip"]) == list(frame["dst_ip"])
assert stoutflow.read_flows(flows).equals(flows)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_public_functions_are_picklable():
    assert pickle.loads(pickle.dumps(stoutflow.score)) is stoutflow.score
