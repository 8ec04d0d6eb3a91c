"""Field semantics of each vendor's log, on synthetic lines based on the vendors' references."""

import json
import os
from datetime import UTC, datetime

import polars as pl
import pytest
import vendors
from read.samples import EVE_ROW, read_tables

from stoutflow.errors import InputError
from stoutflow.flows.join import join_records
from stoutflow.flows.schema import START_SECONDS

HOST, SERVER, PUBLIC = "10.0.0.5", "198.51.100.9", "203.0.113.200"
T0 = 1715932800  # 2024-05-17 08:00:00 UTC
ENDPOINTS = ("src_ip", "src_port", "dst_ip", "dst_port")
SIZES = ("src_bytes", "dst_bytes", "outcome")


def join_lines(*texts):
    return "".join(f"{json.dumps(t) if isinstance(t, dict) else t}\n" for t in texts)


def select_flows(records, *columns):
    joined = join_records(records).sort("start", "src_port", "dst_port")
    return joined.with_columns(pl.col("start").dt.epoch("s") - T0).select(columns).rows()


def count_skip_reasons(ledger):
    return {reason: entry.count for reason, entry in ledger.reasons.items()}


@pytest.fixture
def events(tmp_path):
    def read_events(text, *columns, **options):
        (path := tmp_path / "names.log").write_text(text)
        os.utime(path, (T0, T0))
        _, rows, ledger = read_tables([path], **options)
        return rows.with_columns(time=START_SECONDS - T0).select(columns).rows(), ledger

    return read_events


class TestAws:
    def test_packet_addresses_identify_the_host_behind_a_gateway(self, read):
        text = join_lines(
            "start end bytes packets protocol srcaddr dstaddr pkt-srcaddr pkt-dstaddr srcport"
            " dstport tcp-flags action",
            f"{T0} {T0 + 9} 900 7 6 {HOST} 10.0.9.9 {HOST} {SERVER} 50000 443 3 ACCEPT",
            f"{T0} {T0 + 9} 4000 5 6 10.0.9.9 {HOST} {SERVER} - 443 50000 19 ACCEPT",
        )
        assert select_flows(read(text)[0], *ENDPOINTS, *SIZES) == [
            (HOST, 50000, SERVER, 443, 900, 4000, "closed")
        ]

    def test_intervals_in_separate_files_are_summed(self, read, tmp_path):
        for n, name in enumerate(("a_9f3e.log", "a_07bc.log")):
            seconds = T0 + 60 * n
            row = (
                f"2 1 eni-0a {HOST} {SERVER} 50000 22 6 10 5000 {seconds} {seconds + 60} ACCEPT OK"
            )
            (tmp_path / name).write_text(join_lines(row))
        assert select_flows(read(tmp_path)[0], "src_bytes", "duration") == [(10000, 120.0)]

    def test_a_stream_of_datagrams_is_one_flow(self, read):
        row = f"2 1 eni-0a {HOST} {SERVER} 50000 51820 17 10 5000 {{0}} {{0}} ACCEPT OK"
        text = join_lines(*(row.format(T0 + seconds) for seconds in (0, 63, 121, 1000)))
        assert select_flows(read(text)[0], "src_bytes") == [(15000,), (5000,)]

    def test_empty_and_skipped_intervals_are_counted(self, read):
        empty = f"2 1 eni-0a - - - - - - - {T0} {T0} - "
        rejected = f"2 1 eni-0a {SERVER} {HOST} 50000 22 6 2 120 {T0} {T0} REJECT OK"
        records, ledger = read(join_lines(empty + "NODATA", empty + "SKIPDATA", rejected))
        assert select_flows(records, *SIZES) == [(120, 0, "unanswered")]
        assert count_skip_reasons(ledger) == {"interval with no data": 2}
        assert [gap.kind for gap in ledger.unseen] == ["records lost"]

    def test_headerless_custom_format_requires_aws_format(self, read):
        text = join_lines(*[f"eni-0a {HOST} {SERVER} 17 {T0} 80 ACCEPT"] * 2)
        with pytest.raises(InputError, match="aws_format"):
            read(text)
        layout = "${interface-id} ${srcaddr} ${dstaddr} ${protocol} ${start} ${bytes} ${action}"
        assert read(text, columns={"aws_format": layout})[0]["src_bytes"].to_list() == [80, 80]

    def test_parquet(self, read, tmp_path):
        row = {"srcaddr": HOST, "dstaddr": SERVER, "srcport": 50000, "dstport": 53, "protocol": 17}
        row |= {"packets": 1, "bytes": 70, "start": T0, "end": T0 + 5, "log_status": "OK"}
        pl.DataFrame([row]).write_parquet(tmp_path / "f.parquet")
        records, ledger = read(tmp_path / "f.parquet")
        assert select_flows(records, "start", "duration", "proto", "src_bytes") == [
            (0, 5.0, "udp", 70)
        ]
        assert ledger.sources[0].format == "AWS VPC Parquet"


def test_azure_counters_are_deltas_and_absent_in_version_1(read):
    endpoints = f"{HOST},{SERVER},50000,443,T,O"
    tuples = [f"{T0},{endpoints},A,B,,,,", f"{T0 + 300},{endpoints},A,C,5,500,4,400"]
    tuples += [
        f"{T0 + 310},{endpoints},A,E,1,66,1,66",
        f"{T0 + 400},{HOST},{SERVER},50001,53,U,O,A",
    ]
    document = {"records": [{"properties": {"flows": [{"flows": [{"flowTuples": tuples}]}]}}]}
    records, ledger = read(json.dumps(document, indent=2))
    assert select_flows(records, "start", "duration", "src_bytes", "dst_bytes") == [
        (0, 310.0, 566, 466),
        (400, 0.0, None, None),
    ]
    assert [gap.kind for gap in ledger.unseen] == ["no sizes"]


def test_gcp_byte_counts_exclude_headers(read):
    endpoints = {
        "src_ip": HOST,
        "dest_ip": SERVER,
        "src_port": 50000,
        "dest_port": 443,
        "protocol": 6,
    }
    entry = {"connection": endpoints, "reporter": "SRC", "bytes_sent": "0", "packets_sent": "3"}
    entry |= {"start_time": "2024-05-17T08:00:00.000000001Z", "end_time": "2024-05-17T08:00:02Z"}
    opening = entry | {"connection": endpoints | {"src_port": 50001}, "bytes_sent": None}
    opening["packets_sent"] = None
    records, _ = read(json.dumps([{"jsonPayload": e} for e in (entry, opening)], indent=2))
    assert select_flows(records, "start", "duration", "src_bytes", "outcome") == [
        (0, 2.0, 120, "unanswered"),
        (0, 2.0, None, "unknown"),
    ]


def test_filterlog(read):
    start = "<134>1 2024-05-17T10:00:00+02:00 fw filterlog 7 - - 5,,,100,em0,match"
    four = f"in,4,0x0,,64,1,0,DF,{{}},60,{HOST},{SERVER}"
    records, ledger = read(
        join_lines(
            f"{start},block,in,6,0x00,0x1,64,UDP,17,32,fd00::5,2001:db8::9,40000,53,32",
            f"{start},pass,{four.format('1,icmp')},request,7,1",
            f"{start},pass,{four.format('6,tcp')},50000,443,0,S,1,,65535,,mss",
            f"{start},block,{four.format('6,tcp')},50000,443,0,FA,2,3,65535,,",
            f"{start},block,in,4,0x0,,64",
            "<30>1 2024-05-17T10:00:00+02:00 fw dhcpd 8 - - DHCPACK on 10.0.0.5",
        )
    )
    assert select_flows(records, "start", "src_port", "proto", "src_bytes") == [
        (0, 8, "icmp", None),
        (0, 40000, "udp", 72),
        (0, 50000, "tcp", None),
    ]
    assert count_skip_reasons(ledger) == {
        "another kind of message": 1,
        "bad address": 1,
        "blocked packet of no connection": 1,
    }


class TestFortiGate:
    START = f'logid="00000000{{}}" type="traffic" srcip={SERVER} srcport=50000 proto=6 sessionid=7'

    def format_line(self, logid, age, size, extra=""):
        return (
            f"eventtime={T0 + age} {self.START.format(logid)} {extra} dstip={PUBLIC} dstport=8443"
            f" tranip={HOST} tranport=443 transip=10.0.0.1 duration={age - (logid == 13) * 3}"
            f' action="close" sentbyte={size} rcvdbyte={size} sentpkt=9 rcvdpkt=9'
        )

    def test_cumulative_counters_with_destination_nat(self, read):
        records, _ = read(
            join_lines(self.format_line(20, 120, 1000), self.format_line(13, 200, 1500))
        )
        assert select_flows(records, *ENDPOINTS, *SIZES) == [
            (SERVER, 50000, HOST, 443, 1500, 1500, "closed")
        ]
        assert records["interim"].to_list() == [True, False]

    def test_quoted_value_is_not_parsed_as_fields(self, read):
        name = r'srcname="a \" sentbyte=1 dstport=1"'
        assert select_flows(
            read(join_lines(self.format_line(13, 9, 700, name)))[0], "src_bytes"
        ) == [(700,)]

    def test_single_udp_exchange_excludes_the_idle_timeout(self, read):
        line = (
            self.format_line(13, 183, 70).replace("proto=6", "proto=17").replace("pkt=9", "pkt=1")
        )
        assert select_flows(read(join_lines(line))[0], "start", "duration") == [(3, 0.0)]

    def test_old_versions_have_local_times_and_may_use_commas(self, read):
        line = self.format_line(13, 3, 700).partition(" ")[2].replace(" ", ",")
        records, _ = read(join_lines(f"date=2024-05-17,time=10:00:00,{line}"), tz="Europe/Prague")
        assert select_flows(records, "start", "src_bytes") == [(0, 700)]


def test_palo_alto_blocks_an_application_after_the_server_has_answered(read):
    def format_line(port, kind, action, received):
        return (
            f"1,2024/05/17 10:00:09,01,TRAFFIC,{kind},1,2024/05/17 10:00:09,{HOST},{SERVER},"
            f'0.0.0.0,0.0.0.0,rule,"doe, jo",,ssl,vsys1,a,b,e1,e2,,,{port},1,{port},443,0,0,0x0,'
            f"tcp,{action},0,500,{60 * received},0,2024/05/17 10:00:00,9,any,,1,0x0,x,y,,4,"
            f"{received},n/a"
        )

    text = join_lines(
        format_line(50000, "drop", "deny", 0), format_line(50001, "deny", "reset-both", 2)
    )
    assert select_flows(read(text, tz="Europe/Prague")[0], "start", *SIZES) == [
        (0, 500, 0, "unanswered"),
        (0, 500, 120, "open"),
    ]


@pytest.mark.parametrize("write", [vendors.fortigate, vendors.palo_alto])
def test_invalid_lines_do_not_affect_valid_lines(read, write):
    valid = write(vendors.network(hosts=1)[:6]).splitlines()
    other = valid[0].replace("TRAFFIC", "THREAT").replace('"traffic"', '"utm"')
    quoted = f"May 17 08:00:00 fw sshd[1]: Invalid user a,b x=y {valid[0]}"
    for invalid in ([other], [quoted], [valid[0][:150] + ',"', other], ["", " ", other]):
        records, ledger = read(join_lines(*valid[:3], *invalid, *valid[3:]))
        assert records.equals(read(join_lines(*valid))[0])
        assert ledger.skipped == sum(map(bool, map(str.strip, invalid)))


def test_palo_alto_utc_offset_is_found_at_any_field_index(read):
    text = vendors.palo_alto(vendors.network(hosts=1)[:3])
    assert read(text.replace("," * 56, ","))[0].equals(read(text)[0])


class TestAsa:
    def read_flows(self, read, *messages):
        text = join_lines(
            *(f"May 17 2024 08:00:{seconds:02}: %ASA-6-{message}" for seconds, message in messages)
        )
        return select_flows(read(text)[0], "start", *ENDPOINTS, *SIZES)

    def test_inbound_built_and_teardown_messages_are_one_flow(self, read):
        outer, inner = f"outside:{SERVER}/5000", f"dmz:{HOST}/6000"
        built = f"for {outer} ({SERVER}/5000)(LOCAL\\jo) to {inner} ({PUBLIC}/6000) (jo)"
        teardown = f"for {outer}(LOCAL\\jo) to {inner} duration 0:00:30 bytes 800 TCP FINs from dmz"
        assert self.read_flows(
            read,
            (0, f"302013: Built inbound TCP connection 4 {built}"),
            (31, f"302014: Teardown TCP connection 4 {teardown}"),
        ) == [(0, SERVER, 5000, HOST, 6000, None, 800, "closed")]

    @pytest.mark.parametrize(
        ("ending", "start", "outcome"),
        [
            ("0:00:30 bytes 0 SYN Timeout", 0, "unanswered"),
            ("0:00:00 bytes 0 TCP Reset-O", 30, "refused"),
        ],
    )
    def test_failures(self, read, ending, start, outcome):
        teardown = f"for outside:{SERVER}/445 to inside:{HOST}/50000 duration {ending}"
        [flow] = self.read_flows(read, (30, f"302014: Teardown TCP connection 4 {teardown}"))
        assert (flow[0], flow[1], flow[-1]) == (start, HOST, outcome)

    @pytest.mark.parametrize(
        ("message", "ports"),
        [
            (f"106023: Deny icmp src in:{HOST} dst out:{SERVER} (type 8, code 0) by x", (8, 0)),
            (f"106023: Deny udp src in:{HOST}/5000 dst out:{SERVER}/53 by x", (5000, 53)),
            (f"106001: Inbound TCP connection denied from {HOST}/5000 to {SERVER}/22", (5000, 22)),
            (f"106006: Deny inbound UDP from {HOST}/5000 to {SERVER}/69 on x", (5000, 69)),
            (f"710003: TCP access denied by ACL from {HOST}/5000 to in:{SERVER}/23", (5000, 23)),
            (
                f"106100: access-list a denied tcp in/{HOST}(5000) -> out/{SERVER}(25)"
                " hit-cnt 1 first",
                (5000, 25),
            ),
        ],
    )
    def test_denials(self, read, message, ports):
        [flow] = self.read_flows(read, (0, message))
        assert (*flow[1:5], flow[-1]) == (HOST, ports[0], SERVER, ports[1], "unanswered")


def test_time_zone_abbreviation_causes_a_warning(read):
    text = join_lines(
        f"May 17 2024 04:00:00 EDT: %ASA-4-106023: Deny udp src a:{HOST} dst b:{SERVER}"
    )
    assert "give --tz" in read(text)[1].warnings[0]
    assert select_flows(read(text, tz="America/New_York")[0], "start") == [(0,)]


def test_windows_firewall(read):
    text = join_lines(
        "#Fields: date time action protocol src-ip dst-ip src-port dst-port size",
        f"2024-05-17 10:00:00 DROP ICMP {SERVER} {HOST} - - 84 - - - - 8 0 - RECEIVE 4",
        f"2024-05-17 10:00:01 ALLOW TCP {HOST} {SERVER} 50000 443 0 - 0 0 0 - - - SEND 912",
        "2024-05-17 10:00:02 INFO-EVENTS-LOST - - - - - - - - - - - - 12 -",
    )
    records, ledger = read(text.replace("\n", "\r\n") + "\0" * 99, tz="Europe/Prague")
    assert select_flows(records, "start", "src_port", "src_bytes") == [(0, 8, 84), (1, 50000, None)]
    assert [gap.kind for gap in ledger.unseen] == ["records lost", "no sizes"]


def test_suricata_netflow_and_flow_events_are_deduplicated(read):
    span = {"start": "2024-05-17T08:00:00.000000+0000", "end": "2024-05-17T08:00:01.000000+0000"}
    common = {"timestamp": span["end"], "flow_id": 1, "proto": "UDP", "event_type": "netflow"}
    request = {"src_ip": HOST, "src_port": 50000, "dest_ip": SERVER, "dest_port": 53}
    reply = {"src_ip": SERVER, "src_port": 53, "dest_ip": HOST, "dest_port": 50000}
    both = {"pkts_toserver": 1, "pkts_toclient": 1, "bytes_toserver": 80, "bytes_toclient": 200}
    one_way_events = [
        common | endpoints | {"netflow": span | {"pkts": 1, "bytes": size}}
        for endpoints, size in ((request, 80), (reply, 200))
    ]
    for extra in ([], [common | request | {"event_type": "flow", "flow": span | both}]):
        assert select_flows(read(join_lines(*one_way_events, *extra))[0], "src_ip", *SIZES) == [
            (HOST, 80, 200, "open")
        ]


def test_ecs_separates_flows_from_names_and_alerts(read, events):
    common = {
        "@timestamp": "2024-05-17T08:00:00Z",
        "source": {"ip": HOST, "port": 50000},
        "destination": {"ip": SERVER, "port": 443},
        "network": {"iana_number": "6"},
    }
    sized = {"source.bytes": 500, "source.packets": 5, "destination.bytes": 900}
    text = join_lines(
        common | sized | {"event": {"end": "2024-05-17T08:00:00Z", "duration": 2_000_000_000}},
        common | {"tls": {"client": {"server_name": "A.example"}}},
        common | {"dns": {"question": {"name": "b.example"}, "resolved_ip": [SERVER]}},
        common | {"event": {"kind": "alert"}},
    )
    assert select_flows(read(text)[0], "start", "duration", *SIZES[:2]) == [(-2, 2.0, 500, 900)]
    actual, ledger = events(text, "kind", "name", "answers")
    assert actual == [("dns", "b.example", SERVER), ("tls", "a.example", None)]
    assert ledger.read == 4


class TestNames:
    def test_dnsmasq_attributes_cname_answers_to_the_client(self, events):
        messages = [
            f"query[A] a.example from {HOST}",
            "query[A] ads.example from 10.0.0.6",
            "gravity blocked ads.example is 0.0.0.0",
            "reply a.example is <CNAME>",
            f"reply edge.example is {SERVER}",
            "reply edge.example is 198.51.100.10",
            "query[TXT] no.example from 10.0.0.7",
            "cached no.example is NXDOMAIN",
            "reply stray.example is 192.0.2.1",
        ]
        text = join_lines(*(f"May 17 08:00:00 dnsmasq[9]: {line}" for line in messages))
        actual, ledger = events(text, "src_ip", "name", "result", "answers")
        assert [event for event in actual if event[2] != "asked"] == [
            ("10.0.0.6", "ads.example", "failed", None),
            (HOST, "a.example", "answered", SERVER),
            (HOST, "a.example", "answered", "198.51.100.10"),
            ("10.0.0.7", "no.example", "no_such_name", None),
        ]
        assert (ledger.read, count_skip_reasons(ledger)["answer to no query"]) == (len(messages), 1)

    def test_dnsmasq_with_serial_numbers(self, events):
        messages = [f"1 {HOST}/4000 query[A] a.example from {HOST}"]
        messages += ["2 10.0.0.6/5000 query[A] a.example from 10.0.0.6"]
        messages += [f"1 {HOST}/4000 reply a.example is {SERVER}"]
        text = join_lines(*(f"May 17 08:00:00 dnsmasq[9]: {line}" for line in messages))
        assert events(text, "src_ip", "src_port", "answers")[0][-1] == (HOST, 4000, SERVER)

    @pytest.mark.parametrize(
        ("line", "server", "result"),
        [
            (
                f"17-May-2024 08:00:00.000 client @0x1 {HOST}#4000 (a.example): view in: query:"
                " a.example IN TXT +E(0)K (10.0.0.53)",
                "10.0.0.53",
                "asked",
            ),
            (f"[{T0}] unbound[7:0] info: {HOST} a.example. TXT IN", "127.0.0.1", "asked"),
            (
                f"May 17 08:00:00 unbound[7:0] reply: {HOST} a.example. TXT IN NXDOMAIN 0.1 0 40",
                "127.0.0.1",
                "no_such_name",
            ),
        ],
    )
    def test_bind_and_unbound(self, events, line, server, result):
        actual, _ = events(
            join_lines(line), "time", "src_ip", "dst_ip", "name", "query_type", "result"
        )
        assert actual == [(0, HOST, server, "a.example", "TXT", result)]

    def test_rcode_variants_are_normalized_or_counted(self, events):
        codes = ["NOERROR.", "NoError", "0.0", "nxdomain", "NXDomain(3)", "RCODE12", "NOEROR"]
        line = f"[{T0}] unbound[7:0] reply: {HOST} a.example. A IN {{}} 0.1 0 40"
        actual, ledger = events(join_lines(*map(line.format, codes)), "result")
        assert actual == [("answered",)] * 3 + [("no_such_name",)] * 2 + [("failed",)]
        assert count_skip_reasons(ledger)["bad reply code"] == 1

    @pytest.mark.parametrize(
        ("change", "reason"),
        [({"rcode_name": "NOEROR"}, "bad reply code"), ({"id.orig_h": "10.0.0"}, "bad address")],
    )
    def test_malformed_zeek_dns_rows_cause_a_warning(self, events, change, reason):
        row = {"ts": T0, "id.orig_h": HOST, "id.resp_h": SERVER, "id.resp_p": 53}
        row |= {"query": "a.example", "rcode_name": "NOERROR."}
        actual, ledger = events(join_lines(row, row | change), "result")
        assert actual == [("answered",)] and f"line 2: {reason}" in ledger.warnings[0]

    def test_malformed_eve_dns_events_cause_a_warning(self, events):
        reply = {"type": "answer", "rrname": "a.example", "rcode": "noerror"}
        row = EVE_ROW | {"event_type": "dns", "dest_port": 53, "dns": reply}
        text = join_lines(EVE_ROW, row, row | {"dns": reply | {"rcode": "NOEROR"}})
        actual, ledger = events(text, "result")
        assert actual == [("answered",)] and "line 3: bad reply code" in ledger.warnings[0]

    def test_squid_logs_a_request_when_it_ends(self, events):
        text = join_lines(
            f"{T0 + 5}.000   5000 {HOST} TCP_TUNNEL/200 90 CONNECT a.example:8443 -"
            f" HIER_DIRECT/{SERVER} -",
            f"{T0}.000      0 {HOST} TCP_DENIED/403 90 GET http://u@b.example/x?y - HIER_NONE/- -",
            f'{HOST} - - [17/May/2024:10:00:00 +0200] "GET http://c.example/ HTTP/1.1" 200 9'
            " TCP_HIT:NONE",
        )
        assert events(text, "time", "kind", "dst_ip", "dst_port", "name")[0] == [
            (0, "tls", SERVER, 8443, "a.example"),
            (0, "connect", "127.0.0.1", 80, "b.example"),
            (0, "connect", "127.0.0.1", 80, "c.example"),
        ]

    def test_sysmon_queries_get_the_computer_address(self, events):
        common = {"UtcTime": "2024-05-17 08:00:00.000", "Image": "C:\\a b\\c.exe"}
        query = common | {"QueryName": "a.example", "QueryStatus": "0"}
        query |= {"QueryResults": f"type:  5 b.example;::ffff:{SERVER};"}
        connection = common | {
            "Initiated": True,
            "Protocol": "tcp",
            "SourceIp": HOST,
            "SourcePort": 50000,
        }
        connection |= {"DestinationIp": SERVER, "DestinationPort": 443}
        text = join_lines(
            *(e | {"Computer": c} for e, c in ((query, "a"), (connection, "a"), (query, "b")))
        )
        actual, ledger = events(text, "time", "src_ip", "answers", "process", tz="Asia/Tokyo")
        assert actual[0] == (0, HOST, SERVER, "C:\\a b\\c.exe")
        assert f"'b', so its DNS queries stand under {actual[1][1]}" in ledger.warnings[0]

    def test_a_log_of_names_gives_no_flows(self, read):
        with pytest.raises(InputError, match="has names, but no flows"):
            read(join_lines(f"[{T0}] unbound[7:0] info: {HOST} a.example. A IN"))


class TestYears:
    LINE = (
        f"{{}} fw filterlog: 5,,,1,em0,match,block,in,4,,,64,1,0,,17,udp,60,{HOST},{SERVER},1,2,3"
    )

    def read_years(self, read, directory, modified, *timestamps):
        (path := directory / "a.log").write_text(join_lines(*map(self.LINE.format, timestamps)))
        os.utime(path, (mtime := datetime(*modified, tzinfo=UTC).timestamp(), mtime))
        records, ledger = read(directory)
        warned = any("no year" in warning for warning in ledger.warnings)
        return records.filter(proto="udp")["start"].dt.year().to_list(), warned

    def test_a_log_may_span_the_new_year(self, read, tmp_path):
        timestamps = "Dec 31 23:59:59", "Jan  1 00:00:01", "Feb 29 12:00:00"
        assert self.read_years(read, tmp_path, (2023, 1, 1), *timestamps) == (
            [2022, 2023, 2020],
            False,
        )

    def test_year_is_inferred_from_sibling_logs(self, read, tmp_path):
        row = f"2 1 eni-0a {HOST} {SERVER} 50000 22 6 10 5000 {T0} {T0} ACCEPT OK"
        (tmp_path / "z.log").write_text(join_lines(row))
        assert self.read_years(read, tmp_path, (2031, 1, 1), "May 17 09:00:00") == ([2024], False)
        assert self.read_years(read, tmp_path, (2031, 1, 1), "Dec 17 09:00:00") == ([2030], False)
        assert self.read_years(read, tmp_path, (2031, 1, 1), "Sep 17 09:00:00") == ([2030], True)
