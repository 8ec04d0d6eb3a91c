"""ASNM features of captures, compared with tshark, NumPy and manual calculations."""

import shutil
import subprocess

import numpy as np
import polars as pl
import pytest
from command import refusal, stoutflow
from packets import (
    CLIENT,
    SERVER,
    add_ethernet,
    build_ip,
    build_pcap,
    build_tcp,
    build_tcp_session,
    build_udp,
)

from stoutflow import read_flows
from stoutflow.errors import InputError
from stoutflow.features.asnm import FEATURES, connections, recording
from stoutflow.features.asnm.metrics import describe_asnm_feature
from stoutflow.flows.schema import ACK, FLOW_SCHEMA
from stoutflow.report.table import write_table


@pytest.fixture
def write_capture(tmp_path):
    def write(frames):
        path = tmp_path / "synthetic.pcap"
        path.write_bytes(build_pcap(sorted(frames, key=lambda frame: frame[0])))
        return path

    return write


def get_vector(row, name):
    return [value for column, value in row.items() if column.startswith(f"{name}[")]


def test_features_of_one_connection_match_manual_calculation(write_capture):
    table = connections(write_capture(build_tcp_session(5, (b"a" * 100, b"b" * 2000), gap=0.15)))
    assert table.columns == [*FLOW_SCHEMA, *FEATURES]
    (row,) = table.to_dicts()
    signed = np.array([54, -54, 54, 154, -54, -1514, -594, 54, 54, -54, 54])
    times, is_outbound = np.arange(11) * 0.15, signed > 0
    assert get_vector(row, "OutPktLen1s10i") == [54, 0, 0, 54, 154, 0, 0, 0, 0, 0]
    assert get_vector(row, "InPkt4s10i")[:5] == [1, 2, 1, 1, 0]
    assert get_vector(row, "InPkt64s20iTr1KB")[:3] == [3, 2, 0]
    assert [row[f"ConTcp{flag}CntIn"] for flag in ("Syn", "Psh", "Fin", "Urg")] == [1, 2, 1, 0]
    assert [row["BytesTCPSess"], row["ModTCPHdrLen"], row["CntDataPktOut"]] == [2100, 5, 1]
    assert row["MedTdiff2Pkts"] == pytest.approx(0.15)
    assert get_vector(row, "FourGonModulAllN") == pytest.approx(np.abs(np.fft.fft(signed))[:10])
    assert get_vector(row, "PolyTime3ordOut") == pytest.approx(
        np.polyfit(times[is_outbound], signed[is_outbound], 3)
    )
    gaussian = np.exp(-0.5 * np.array([2.0, 0, 2.0]) ** 2)
    assert get_vector(row, "GaussProds2Out") == pytest.approx(
        [gaussian @ [54, 54, 154] / gaussian.sum(), 54]
    )
    assert get_vector(row, "GaussProds8Out") == [0] * 8


def test_neighbour_counts_with_reused_ports(write_capture, monkeypatch):
    monkeypatch.setattr(recording, "_BATCH_SIZE", 2)
    starts = (0, 100, 350, 900)
    frames = [
        f
        for start in starts
        for f in build_tcp_session(start, (b"x" * (start + 1),), isn=1000 * start + 1)
    ]
    frames += build_tcp_session(120, server="198.51.100.2") + add_ethernet(
        [(130, build_udp(CLIENT, 9, SERVER, 53))]
    )
    table = connections(write_capture(frames)).filter(dst_ip=SERVER)
    assert table["BytesTCPSess"].to_list() == [1, 101, 351, 901]
    assert table["CntOfOldFlows"].to_list() == [0, 1, 1, 0]
    assert table["CntOfNewFlows"].to_list() == [1, 1, 0, 0]


def test_fragments_count_for_their_connection(write_capture):
    body = build_tcp(CLIENT, 50000, SERVER, 80, ACK, b"x" * 60)[20:]
    first = build_ip(CLIENT, SERVER, 6, body[:40], name=7, more=True)
    second = build_ip(CLIENT, SERVER, 6, body[40:], name=7, offset=40)
    (row,) = connections(write_capture(add_ethernet([(0, first), (0.1, second)]))).to_dicts()
    assert [row["SumPktOut"], row["BytesTCPSess"]] == [2, 60]


def test_no_tcp_gives_an_empty_table(write_capture):
    table = connections(write_capture(add_ethernet([(0, build_udp(CLIENT, 9, SERVER, 53))])))
    assert table.shape == (0, len(FLOW_SCHEMA) + len(FEATURES))


def test_packet_limit_raises_input_error(write_capture, monkeypatch):
    monkeypatch.setattr(recording, "MAX_PACKET_COUNT", 5)
    with pytest.raises(InputError, match="more than the 5"):
        connections(write_capture(build_tcp_session()))


def test_command_reads_pipe_and_rejects_flow_log(write_capture, tmp_path):
    capture, output, log = (
        write_capture(build_tcp_session()),
        tmp_path / "asnm.parquet",
        tmp_path / "flows.csv",
    )
    with capture.open("rb") as pipe:
        stoutflow("flows", "-", "--features", "asnm", "-o", output, stdin=pipe)
    assert pl.read_parquet(output).equals(connections(capture))
    write_table([read_flows(capture)], log)
    assert "a flow log will not do" in refusal("flows", log, "--features", "asnm", "-o", output)


def test_real_connections_match_metered_flows_and_are_finite(data):
    table = connections(data / "captures/apps")
    flows = read_flows(data / "captures/apps").filter(proto="tcp")
    assert table.select(*FLOW_SCHEMA).equals(flows)
    assert np.isfinite(table.select(FEATURES).to_numpy()).all()
    for side, end in (("Out", "src"), ("In", "dst")):
        assert (table[f"SumPkt{side}"] == table[f"{end}_packets"]).all()


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
@pytest.mark.parametrize("name", ["netflix.pcap", "alexa-app.pcapng"])
def test_packets_and_flags_against_tshark(data, name):
    path = data / "captures/apps" / name
    flags = {"Fin": "fin", "Syn": "syn", "Rst": "reset", "Psh": "push", "Ack": "ack", "Urg": "urg"}
    fields = ["ip.src", "tcp.srcport", "ip.dst", "tcp.dstport", "ip.len"]
    fields += [f"tcp.flags.{flag}" for flag in flags.values()]
    command = ["tshark", "-r", path, "-Y", "ip and tcp and not icmp", "-T", "fields"]
    command += [part for field in fields for part in ("-e", field)]
    endpoints = ["src_ip", "src_port", "dst_ip", "dst_port"]
    text = subprocess.run(command, capture_output=True, check=True).stdout
    packets = pl.read_csv(
        text, separator="\t", has_header=False, new_columns=[*endpoints, "size", *flags]
    )
    expected = packets.group_by(endpoints).agg(
        pl.len(), (pl.col("size") + 14).sum(), pl.col(*flags).sum()
    )
    table, actual = connections(path).filter(~pl.col("src_ip").str.contains(":")), {}
    for side, key in (("Out", endpoints), ("In", endpoints[2:] + endpoints[:2])):
        counts = [f"SumPkt{side}", f"SumPktLen{side}", *(f"ConTcp{f}Cnt{side}" for f in flags)]
        for row in table.filter(pl.col(counts[0]) > 0).select(*key, *counts).rows():
            actual[row[:4]] = tuple(np.add(actual.get(row[:4], 0), row[4:]))
    assert actual == {row[:4]: row[4:] for row in expected.rows()}


def test_every_feature_has_a_description():
    descriptions = dict(zip(FEATURES, map(describe_asnm_feature, FEATURES), strict=True))
    assert descriptions["MedPktLenIn"] == ("median bytes of the server's packets", True)
    assert descriptions["PolyTime13ordOut[13]"] == (
        "how the sizes of the client's packets change over time",
        False,
    )
    measured = [text for text, has_value in descriptions.values() if has_value]
    assert len(set(measured)) == len(measured)
