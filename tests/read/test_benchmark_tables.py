"""Benchmark tables in files: layouts, labels, size limits and conversion to flows."""

import io
import lzma
import os
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

import stoutflow
from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger
from stoutflow.read.reader import read_records
from stoutflow.read.tables import SizeColumns, is_table, parsing, read_table

MAX_FLOAT32 = float(np.finfo(np.float32).max)
RAW_UNSW = "tables/unsw-nb15/raw49_all_classes.csv.xz"
KDD_ROW = "0,tcp,http,SF,181,5450" + ",0" * 35
CIC = (
    "Flow ID, Source IP, Source Port, Destination IP, Destination Port, Protocol, Timestamp,"
    " Flow Duration, Total Fwd Packets, Total Backward Packets,Total Length of Fwd Packets,"
    " Total Length of Bwd Packets, Flow IAT Mean, Fwd IAT Mean, Label\n"
    "a,10.0.0.1,5000,10.0.0.2,80,6,{time},1500000,3,2,100.0,2000,1,1,DoS Hulk\n"
)
NF = (
    "FLOW_START_MILLISECONDS,FLOW_END_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,"
    "L4_DST_PORT,PROTOCOL,L7_PROTO,IN_BYTES,IN_PKTS,OUT_BYTES,OUT_PKTS,CLIENT_TCP_FLAGS,"
    "SERVER_TCP_FLAGS,ICMP_TYPE,Label,Attack\n"
    "1424242193040,1424242195540,10.0.0.1,4894,10.0.0.2,443,6,91.0,900,7,4000,6,27,19,0,0,Benign\n"
    "1424242194000,1424242194000,10.0.0.3,0,10.0.0.2,0,1,0.0,84,1,0,0,0,0,771,1,scanning\n"
)


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="t.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write_text


def load_records(path):
    return read_records([path], Ledger())


@pytest.mark.parametrize(
    ("name", "header", "attack_count", "dropped"),
    [
        ("nsl-kdd/KDDTest+.txt.xz", None, 12_833, ["difficulty"]),
        ("unsw-nb15/UNSW_NB15_testing-set.csv.xz", 0, 45_332, ["id"]),
        ("cic/cicids2017_webattacks_slice.csv.xz", 0, 2_180, ["dst_port"]),
    ],
)
def test_real_tables_match_pandas(data, name, header, attack_count, dropped):
    table = read_table(data / "tables" / name)
    expected = pd.read_csv(data / "tables" / name, header=header)
    assert (table.malicious.sum(), table.dropped) == (attack_count, dropped)
    assert table.rows.shape == expected.shape
    first = 0 if header is None else 1
    for actual, (_, column) in zip(table.features, expected.iloc[:, first:].items(), strict=False):
        if actual.dtype == pl.String:
            assert actual.to_list() == column.tolist()
        else:
            np.testing.assert_allclose(actual.to_numpy(), column.clip(-MAX_FLOAT32, MAX_FLOAT32))


def test_arff_and_csv_give_equal_rows(data):
    arff, text = (read_table(data / f"tables/nsl-kdd/KDDTest-21.{k}.xz") for k in ("arff", "txt"))
    assert arff.features.equals(text.features)
    assert arff.malicious.equals(text.malicious)
    assert arff.dropped == []


def test_raw_unsw_is_equal_without_header_and_as_flows(data, write_file):
    table = read_table(data / RAW_UNSW)
    headerless = write_file(
        lzma.decompress((data / RAW_UNSW).read_bytes()).decode().split("\n", 1)[1]
    )
    assert read_table(headerless).features.equals(table.features)
    assert {"Normal", "Backdoor", "Fuzzers"} < set(table.classes)
    flows = load_records(headerless)
    ip = table.features["proto"] != "arp"
    assert flows["start"].equals(table.times.filter(ip))
    assert flows["src_ip"].to_list() == table.hosts.filter(ip).to_list()
    assert (
        flows["dst_bytes"].to_list() == table.features[table.sizes.dst_bytes].filter(ip).to_list()
    )
    assert (flows["label"] == "malicious").sum() == table.malicious.filter(ip).sum()


def test_cic_files_concatenate_despite_different_duplicate_column_names(data):
    table = read_table(data / "tables/cic")
    assert table.features.height == 9_971 + 10_180
    assert (table.classes == "Web Attack - XSS").sum() == 752


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        ("7/7/2017 3:30", (2017, 7, 7, 15, 30)),
        ("03/07/2017 08:55:58", (2017, 7, 3, 8, 55, 58)),
        ("02/01/2023 03:04:05", (2023, 1, 2, 3, 4, 5)),
        ("02/01/2023 12:04:05 AM", (2023, 1, 2, 0, 4, 5)),
        ("02/01/2023 01:04:05 PM", (2023, 1, 2, 13, 4, 5)),
        ("2018-12-01 10:51:39.500000", (2018, 12, 1, 10, 51, 39, 500_000)),
    ],
)
def test_cic_with_flow_ids_gives_flows(write_file, time, expected):
    path = write_file(CIC.format(time=time))
    flow = load_records(path).row(0, named=True)
    assert flow["start"] == read_table(path).times[0] == datetime(*expected, tzinfo=UTC)
    assert (flow["duration"], flow["src_bytes"], flow["dst_bytes"]) == (1.5, 220, 2080)
    assert (flow["label"], flow["family"], flow["dst_port"]) == ("malicious", "DoS Hulk", 80)


def test_nf_with_times_gives_flows(write_file):
    flows = load_records(write_file(NF))
    assert flows.select("duration", "src_port", "dst_port", "src_bytes", "label").rows() == [
        (2.5, 4894, 443, 900, "benign"),
        (0.0, 3, 3, 84, "malicious"),
    ]
    assert read_table(write_file(NF)).classes.to_list() == ["Benign", "scanning"]


@pytest.mark.filterwarnings("ignore::stoutflow.InputWarning")
def test_benchmark_flows_are_equal_from_csv_frame_and_parquet(data, write_file, tmp_path):
    unsw = lzma.decompress((data / RAW_UNSW).read_bytes()).decode()
    for text in (unsw, NF, CIC.format(time="7/7/2017 3:30")):
        path = write_file(text)
        frame = pl.read_csv(path, infer_schema_length=None)
        frame.write_parquet(tmp_path / "t.parquet")
        expected = stoutflow.read_flows(path)
        for source in (frame, tmp_path / "t.parquet"):
            actual = stoutflow.read_flows(source).select(expected.columns)
            assert actual.sort(pl.all()).equals(expected.sort(pl.all()))
    timed = frame.cast({" Flow Duration": pl.Duration("us")})
    assert stoutflow.read_flows(timed)["duration"].to_list() == [1.5]
    assert stoutflow.read_flows(frame, columns={"benign": "DoS Hulk"})["label"][0] == "benign"
    relabelled = frame.with_columns(mine=pl.lit("normal"))
    assert stoutflow.read_flows(relabelled, columns={"label": "mine"})["label"][0] == "benign"
    read_records([path], ledger := Ledger())
    assert "Malicious: 'DoS Hulk'" in ledger.list_label_notes()[0]


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_CELLS", 250, "limit of 250 cells"),
        ("MAX_ROWS", 80, "limit of 80 rows"),
        ("MAX_TEXT_BYTES", 1500, "limit of 1,500 bytes of text"),
        ("get_memory_limit", lambda: 50_000, "would not fit"),
    ],
)
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_cumulative_size_limit_is_checked_before_parsing(
    tmp_path, monkeypatch, limit, value, cause, kind
):
    frame = pl.DataFrame({"a": [1, 2] * 25, "b": "x" * 20, "y": [0, 1, 1, 0, 0] * 10})
    for name in "12":
        getattr(frame, f"write_{kind}")(tmp_path / name)
    monkeypatch.setattr(parsing, limit, value)
    assert read_table(tmp_path / "1", "y").features.height == 50
    monkeypatch.setattr(parsing, "_create_partition", None)
    with pytest.raises(InputError, match=f"2: .*{cause}"):
        read_table(tmp_path, "y")
    with pytest.raises(InputError, match=r"the frame: the table"):
        monkeypatch.setattr(parsing, "MAX_ROWS", 49)
        read_table(frame, "y")


def test_table_without_addresses_is_rejected_as_flow_log(write_file):
    with pytest.raises(InputError, match="without addresses and times"):
        load_records(write_file(f"{KDD_ROW},normal,20\n"))


def test_malformed_first_row_is_counted_but_title_is_not(write_file):
    ledger = read_table(write_file(f"NSL-KDD, test\n{KDD_ROW[9:]}\n{KDD_ROW},normal,20\n")).ledger
    assert (ledger.used, ledger.skipped) == (1, 1)


def test_score_output_columns_are_excluded_from_features(write_file):
    table = read_table(write_file("a,y,score,malicious,proven\n1,0,0.1,false,false\n"), "y")
    assert table.features.columns == ["a"]


def test_unlabelled_table_requires_labelled_false(write_file):
    path = write_file(f"{KDD_ROW}\n{KDD_ROW}\n")
    assert read_table(path, labelled=False).malicious.to_list() == [None, None]
    with pytest.raises(InputError, match="no label column"):
        read_table(path)


@pytest.mark.parametrize("parquet", [False, True])
def test_generic_table_with_label_column(write_file, parquet):
    header = "id, ts,peer,src_ip,dur,sbytes,dbytes,spkts,dpkts,proto,attack_type,Verdict\n"
    first_row = "1,1500000000,10.0.0.9,10.0.0.1,0.5,Infinity,1e300,NaN,2,tcp,none,normal\n"
    second_row = "2,1500000060,10.0.0.9,10.0.0.2,1.5,7,8,,3,udp,dos,dos\n"
    path = write_file(
        header + first_row + "\ufeff" * (not parquet) + header * (not parquet) + second_row
    )
    if parquet:
        pl.read_csv(path).write_parquet(path := path.with_name("t.bin"))
    table = read_table(path, "verdict")
    assert table.features.rows() == [
        (0.5, MAX_FLOAT32, MAX_FLOAT32, None, 2, "tcp"),
        (1.5, 7, 8, None, 3, "udp"),
    ]
    assert table.dropped == ["id", "ts", "peer", "src_ip", "attack_type"]
    assert (table.malicious.to_list(), table.ledger.skipped) == ([False, True], 0)
    assert table.hosts.to_list() == ["10.0.0.1", "10.0.0.2"]
    assert table.times.dt.epoch("s").to_list() == [1500000000, 1500000060]
    assert table.sizes == SizeColumns("dur", "sbytes", "dbytes", "spkts", "dpkts")
    assert table.rows["Verdict"].to_list() == ["normal", "dos"]
    assert not is_table([path])


@pytest.mark.parametrize(
    ("column", "values", "benign"),
    [
        ("y", ("-1", "1"), "-1"),
        ("y", ("0", "2"), "0"),
        ("y", ("ok", "bad"), "OK"),
        ("y", ("normal", "normal-dns"), "normal"),
        ("is_benign", ("1", "0"), "1"),
    ],
)
def test_ambiguous_labels_are_rejected(write_file, column, values, benign):
    path = write_file(f"a,{column}\n" + "".join(f"5,{value}\n" for value in values))
    with pytest.raises(InputError, match="cannot tell which"):
        read_table(path, column)
    assert read_table(path, f"{column}={benign}").malicious.to_list() == [False, True]


def test_rows_of_unknown_class_are_skipped_but_scored(write_file):
    path = write_file("a,y\n1,BENIGN\n2,Background\n3,Bot\n")
    assert read_table(path, "y").features["a"].to_list() == [1, 3]
    assert read_table(path, "y", labelled=False).malicious.to_list() == [False, None, True]


def test_files_concatenate_by_column_name_or_are_rejected(write_file):
    first = write_file("a,b,y\n1,2,0\n")
    assert read_table([first, write_file("y,b,a\n1,4,3\n", "u")], "y").features.rows() == [
        (1, 2),
        (3, 4),
    ]
    with pytest.raises(InputError, match="only one has b, c"):
        read_table([first, write_file("a,c,y\n1,2,0\n", "v")], "y")


def test_is_table_does_not_consume_a_pipe(monkeypatch):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, f"{KDD_ROW},normal,20\n{KDD_ROW},smurf.,3\n".encode())
    os.close(write_fd)
    with io.TextIOWrapper(os.fdopen(read_fd, "rb")) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert is_table(["-"])
        assert read_table("-").classes.to_list() == ["normal", "smurf"]


def test_flow_logs_and_captures_are_not_tables(data):
    assert not any(
        is_table([data / directory]) for directory in ("ctu13", "hosts", "captures/formats")
    )
