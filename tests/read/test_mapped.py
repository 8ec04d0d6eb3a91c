"""Generic flow tables with mapped columns, in files and in memory."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from command import refusal, stoutflow

from stoutflow.errors import InputError
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.read.frames import convert_frame_to_records

T0 = datetime(2024, 5, 17, 8, 0, 0, 250000, tzinfo=UTC)
ENDPOINTS = {"src_ip": "10.0.0.5", "dst_ip": "198.51.100.9", "dst_port": 443, "protocol": "TCP"}
ADDRESS_PAIR = "10.0.0.5,198.51.100.9"


def convert_frame(row, **options):
    frame = row if isinstance(row, pl.DataFrame) else pl.DataFrame([{"time": T0} | ENDPOINTS | row])
    return pl.concat(convert_frame_to_records(frame, ReadContext("frame", Ledger(), **options)))


@pytest.mark.parametrize(
    "time",
    [
        T0,
        T0.astimezone(ZoneInfo("Asia/Tokyo")),
        datetime(2024, 5, 17, 10, 0, 0, 250000),
        "2024-05-17 10:00:00.25",
        "2024-05-17T04:00:00.250-04:00",
        T0.timestamp(),
        *(round(T0.timestamp() * 1000) * scale for scale in (1, 10**3, 10**6)),
    ],
)
def test_times_of_any_type(time):
    assert convert_frame({"time": time}, tz="Europe/Prague")["start"].to_list() == [T0]


@pytest.mark.parametrize(
    "row",
    [
        *({"duration": value} for value in (1.5, timedelta(seconds=1.5), "0:00:01.5", "1500ms")),
        {"duration_ms": 1500},
        {"Elapsed (microseconds)": 1_500_000},
        {"duration": 15, "end_time": T0 + timedelta(seconds=1.5)},
    ],
)
def test_durations_of_any_type(row):
    assert convert_frame(row)["duration"].to_list() == [1.5]


def test_ambiguous_duration_unit_error_names_the_column():
    with pytest.raises(InputError, match=r"flow_duration is '1500'.*ambiguous.*duration_unit"):
        convert_frame({"Flow Duration": 1500})
    assert (
        convert_frame({"Flow Duration": 1500}, columns={"duration_unit": "ms"})["duration"][0]
        == 1.5
    )


@pytest.mark.parametrize("protocol", ["TCP", "tcp", 6, 6.0, "6", "HTTPS", "tcp."])
def test_numbers_of_any_type(protocol):
    row = {"protocol": protocol, "sport": 50000.0, "bytes_out": 700.0, "bytes_in": "900"}
    records = convert_frame(row | {"packets": float("nan")})
    assert records.select("proto", "src_port", "src_bytes", "dst_bytes", "packets").rows() == [
        ("tcp", 50000, 700, 900, None)
    ]


def test_frame_with_ecs_columns_is_detected():
    endpoints = {"source": {"ip": "10.0.0.5", "bytes": 70}, "destination": {"ip": "198.51.100.9"}}
    extra = {"network.transport": "udp", "event.duration": timedelta(seconds=2), "@timestamp": T0}
    frame = pl.DataFrame([endpoints | extra]).cast({"network.transport": pl.Categorical})
    assert convert_frame(frame).select("start", "duration", "src_bytes").rows() == [(T0, 2.0, 70)]


def test_malformed_rows_are_reported_by_row_number():
    frame = pl.DataFrame(
        {"ts": [T0, None, T0], "src": ["10.0.0.5", "10.0.0.5", "pc"], "dst": "::1"}
    )
    ledger = Ledger()
    assert pl.concat(convert_frame_to_records(frame, ReadContext("frame", ledger))).height == 1
    assert {reason: entry.examples for reason, entry in ledger.reasons.items()} == {
        "bad time": ["frame:2"],
        "bad address": ["frame:3"],
    }


def test_unidirectional_rows_are_joined(read):
    rows = ["1715932800,10.0.0.5:50000,198.51.100.9:443,6,700"]
    rows += ["1715932800,198.51.100.9:443,10.0.0.5:50000,6,900"]
    records, _ = read("\n".join(["ts,source,destination,proto,bytes", *rows, ""]))
    flows = join_records(records).select("src_ip", "dst_port", "src_bytes", "dst_bytes")
    assert flows.rows() == [("10.0.0.5", 443, 700, 900)]


@pytest.mark.parametrize(
    ("extra", "size", "kinds"),
    [
        ("bytes", None, {"one total", "no durations"}),
        ("duration_ms", None, {"no sizes"}),
        ("bytes_out", 7, {"no packet counts", "no replies", "no durations"}),
    ],
)
def test_missing_columns_are_recorded_as_coverage_gaps(read, extra, size, kinds):
    records, ledger = read(
        f"date;time;src;dst;dport;{extra}\n2024-05-17;08:00:00;10.0.0.5;::9;53;7\n"
    )
    assert records.select("proto", "src_bytes").rows() == [("udp", size)]
    assert {gap.kind for gap in ledger.unseen} == {"no protocol", *kinds}


def test_nested_json_paths_are_mapped(read):
    text = '{"when": 1715932800, "a": {"ip": "10.0.0.5"}, "b": {"ip": "::9"}, "action": "Denied"}\n'
    records, _ = read(text, columns={"start": "when", "src_ip": "a.ip", "dst_ip": "b.ip"})
    assert join_records(records).select("dst_ip", "outcome").rows() == [("::9", "unanswered")]


def test_errors_name_the_missing_column_or_setting(read):
    with pytest.raises(InputError, match=r"no column is known as its time: give start under"):
        read(f"when,src,dst\n1715932800,{ADDRESS_PAIR}\n")
    with pytest.raises(InputError, match="no column 'moment', which the configuration names"):
        read(f"when,src,dst\n1715932800,{ADDRESS_PAIR}\n", columns={"start": "moment"})
    with pytest.raises(InputError, match=r"time is '01/02/2024 08:00:00'.*time_format"):
        read(f"time,src,dst\n01/02/2024 08:00:00,{ADDRESS_PAIR}\n")


def test_the_configuration_maps_columns(tmp_path):
    (table := tmp_path / "t.csv").write_text(
        f"Kdy,Od,Komu,Odesláno\n17.5.2024 8:00,{ADDRESS_PAIR},2\n"
    )
    settings = 'start = "Kdy"\nsrc_ip = "Od"\ndst_ip = "Komu"\nsrc_bytes = "Odesláno"\n'
    settings += 'time_format = "%d.%m.%Y %H:%M"\nbytes_unit = "KiB"\n'
    (config := tmp_path / "c.toml").write_text(f"[columns]\n{settings}")
    stoutflow("--config", config, "flows", table, "-o", tmp_path / "f.csv")
    assert pl.read_csv(tmp_path / "f.csv")["src_bytes"].to_list() == [2048]
    config.write_text('[columns]\nsrcip = "Od"\n')
    assert "use src_ip" in refusal("--config", config, "flows", table)
