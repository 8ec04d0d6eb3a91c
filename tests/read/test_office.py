"""One synthetic office gives the same findings in every format that holds their evidence."""

import random
from contextlib import closing, suppress

import polars as pl
import pytest
import vendors
from read.samples import concat_batches, read_tables
from vendors import BEACON, SWEEP, TUNNEL, UPLOAD

import stoutflow
from stoutflow.alerts.eve import alert_event
from stoutflow.errors import InputError
from stoutflow.flows.ledger import Ledger
from stoutflow.read import follow
from stoutflow.read.follow import Follower, FollowOptions
from stoutflow.read.options import ReadOptions
from stoutflow.report.json import as_json

ROWS = vendors.network(hosts=6)
LOOKUPS = vendors.lookups(ROWS)
EXPECTED_FINDINGS = {(BEACON, "beacon"), (SWEEP, "fanout"), (UPLOAD, "upload")}
FLOW_LOGS = [*vendors.WITH_SIZES, *vendors.WITHOUT_SIZES]
ZEEK_WRAPPERS = (vendors.zeek_in_syslog, vendors.zeek_in_elastic, vendors.zeek_in_splunk)
PLAIN_WRITER_BY_WRAPPER = dict.fromkeys((*ZEEK_WRAPPERS, vendors.zeek_in_array), vendors.zeek_json)
PLAIN_WRITER_BY_WRAPPER |= {
    vendors.ecs_dotted: vendors.ecs_nested,
    vendors.aws_in_cloudwatch: vendors.aws,
}
# Their lines have the same form as those of one endpoint.
BOTH_ENDPOINT_WRITERS = (vendors.aws_at_both_ends, vendors.gcp_at_both_ends)
ALL_WRITERS = [
    *(w for w in FLOW_LOGS if w not in BOTH_ENDPOINT_WRITERS),
    *vendors.RESOLVERS,
    vendors.squid,
]


def scan_logs(directory, **logs):
    for name, text in logs.items():
        (directory / name).write_text(text)
    report = stoutflow.scan(directory)
    findings = {
        (host.ip, e.signal): e for host in report.hosts for e in host.evidence if e.score >= 0.5
    }
    return report, findings


def format_log(write, count=None):
    return write((LOOKUPS if write in vendors.RESOLVERS else ROWS)[:count])


@pytest.mark.parametrize(("write", "plain"), PLAIN_WRITER_BY_WRAPPER.items())
def test_wrapped_log_yields_equal_records(write, plain, read):
    records, expected = (
        read(format_log(w, 50).encode())[0].drop("observer") for w in (write, plain)
    )
    assert records.equals(expected)


@pytest.mark.parametrize(
    "write",
    [vendors.zeek_json, *(w for w in vendors.WITH_SIZES if w not in PLAIN_WRITER_BY_WRAPPER)],
)
def test_with_sizes(write, tmp_path):
    report, findings = scan_logs(tmp_path, log=write(ROWS))
    assert (set(findings), report.flows) == (EXPECTED_FINDINGS, len(ROWS))
    flows = stoutflow.read_flows(tmp_path)
    for end in ("src", "dst"):
        name = f"{end}_{'bytes' if flows['byte_layer'][0] == 'ip' else 'frames'}"
        assert flows[f"{end}_bytes"].sum() == pytest.approx(sum(r[name] for r in ROWS), rel=1e-4)


@pytest.mark.parametrize("write", vendors.WITHOUT_SIZES)
def test_without_sizes(write, tmp_path):
    report, findings = scan_logs(tmp_path, log=write(ROWS))
    logs_failures = "sysmon" not in write.__name__
    assert set(findings) == {(BEACON, "beacon"), *[(SWEEP, "fanout")] * logs_failures}
    assert report.flows == sum(logs_failures or not row["blocked"] for row in ROWS)
    kinds = {gap.kind for gap in report.blind_spots}
    assert kinds & {"no sizes", "one total"} and "one direction" not in kinds


@pytest.mark.parametrize(
    ("dropped", "gaps", "expected"),
    [
        (["Duration (ms)", "Protocol"], {"no durations", "no protocol"}, EXPECTED_FINDINGS),
        (
            ["Bytes Received", "Destination Port"],
            {"no replies", "no ports"},
            EXPECTED_FINDINGS - {(SWEEP, "fanout")},
        ),
    ],
)
def test_missing_columns_cause_coverage_gaps_and_no_false_findings(
    dropped, gaps, expected, tmp_path
):
    table = pl.read_csv(vendors.table(ROWS).encode()).drop(dropped)
    report, findings = scan_logs(tmp_path, log=table.write_csv())
    assert set(findings) == expected
    assert {gap.kind for gap in report.blind_spots} >= {"no packet counts", *gaps}


def test_logins_of_unknown_size_are_not_password_guessing(tmp_path):
    logins = [row | {"dst_ip": "10.0.0.99", "dst_port": 22} for row in ROWS if row["blocked"]]
    logins = [row | {"blocked": False} for row in logins]
    _, findings = scan_logs(tmp_path, log=vendors.windows_firewall(logins))
    assert "guessing" not in {signal for _, signal in findings}


def test_flows_without_sizes_are_read_back(tmp_path):
    (log := tmp_path / "log").write_text(format_log(vendors.pfsense, 50))
    (flows := stoutflow.read_flows(log)).write_parquet(tmp_path / "flows.parquet")
    assert stoutflow.read_flows(tmp_path / "flows.parquet").equals(flows)
    assert stoutflow.read_flows(flows).equals(flows)


@pytest.mark.parametrize("write", vendors.RESOLVERS)
def test_resolver_log_with_and_without_flows(write, tmp_path):
    tunnel = {(TUNNEL, "dns_tunnel")}
    report, findings = scan_logs(tmp_path, names=write(LOOKUPS))
    assert set(findings) == tunnel
    [host] = (host for host in report.hosts if host.ip == TUNNEL)
    assert "127.0.0.1" not in alert_event(host, findings[TUNNEL, "dns_tunnel"], 1) + str(
        as_json(report)
    )
    report, findings = scan_logs(tmp_path, vpc=vendors.aws(ROWS))
    assert (set(findings), report.flows) == (EXPECTED_FINDINGS | tunnel, len(ROWS))
    assert (
        "127.0.0.1"
        not in findings[TUNNEL, "dns_tunnel"].filter + findings[TUNNEL, "dns_tunnel"].summary
    )
    has_answers = write in (vendors.dnsmasq, vendors.route53)
    assert findings[BEACON, "beacon"].domains == ("drab-heron.net",) * has_answers


def test_squid_log_with_and_without_flows(tmp_path):
    for logs in ({"squid": vendors.squid(ROWS)}, {"conn": vendors.zeek_tsv(ROWS)}):
        assert scan_logs(tmp_path, **logs)[1][BEACON, "beacon"].domains == ("drab-heron.net",)


def test_sysmon_adds_the_process_to_another_sources_findings(tmp_path):
    report, findings = scan_logs(tmp_path, a=vendors.sysmon_xml(ROWS, LOOKUPS), b=vendors.gcp(ROWS))
    assert (set(findings), report.flows) == (
        EXPECTED_FINDINGS | {(TUNNEL, "dns_tunnel")},
        len(ROWS),
    )
    for key in ((BEACON, "beacon"), (TUNNEL, "dns_tunnel")):
        assert findings[key].processes == (vendors.IMPLANT,)
        assert vendors.IMPLANT in findings[key].summary


def test_several_firewalls_count_each_connection_once(tmp_path):
    writers = (vendors.pfsense, vendors.asa, vendors.fortigate, vendors.palo_alto)
    report, findings = scan_logs(tmp_path, **{write.__name__: write(ROWS) for write in writers})
    assert (set(findings), report.flows) == (EXPECTED_FINDINGS, len(ROWS))


@pytest.mark.parametrize("write", [w for w in ALL_WRITERS if format_log(w, 1).endswith("\n")])
def test_growing_log_matches_complete_log(write, tmp_path, monkeypatch):
    monkeypatch.setattr(follow, "_LISTING_PAUSE_FACTOR", 0)
    (path := tmp_path / "log").write_bytes(data := format_log(write, 40).encode())
    records, events, ledger = read_tables([path])
    split_offset = data.index(b"\n", len(data) // 2) + 1
    # Between a query and its answer, and between a packet and its copy.
    if marker := {vendors.dnsmasq: b"reply", vendors.pfsense: b",out,"}.get(write):
        split_offset = data.rindex(b"\n", 0, data.index(marker, split_offset)) + 1
    live_ledger, batches = Ledger(), []
    options = FollowOptions([str(path)], ReadOptions(names=True))
    with closing(Follower(options, [], live_ledger)) as follower:
        for stop in (split_offset, len(data)):
            path.write_bytes(data[:stop])
            batches += (batch for block in follower.poll() for batch in block)
    assert live_ledger.read == ledger.read
    assert concat_batches(batches, "records").equals(records)
    assert concat_batches(batches, "events").height == events.height


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 3, 30))):
        offset, length = rng.randrange(len(data) + 1), rng.choice((0, 1, 1, 4, 40))
        replacements = (
            b"",
            b"-",
            b"9" * 25,
            b"\xff\0",
            b"1e999",
            b"null",
            data[offset // 2 :][:60],
        )
        data[offset : offset + length] = rng.choice(
            (*replacements, *map(str.encode, '\n"\\{}[],:= /é'))
        )
    return bytes(data[: rng.choice((None, None, len(data) * 3 // 4))])


@pytest.mark.parametrize("write", ALL_WRITERS)
def test_corruption_is_counted_or_raises(write, tmp_path):
    rng, data, success_count = random.Random(write.__name__), format_log(write, 12).encode(), 0
    for copies in (1, 3):
        parts = [data, *(corrupt_bytes(data, rng) for _ in range(copies))]
        (path := tmp_path / "log").write_bytes(b"\n".join(parts))
        with suppress(InputError):
            records, _, ledger = read_tables([path])
            assert ledger.used == records.height
            assert not any(c.has_nulls() for c in records if c.name in ("start", "dst_ip"))
            success_count += 1
    assert success_count
