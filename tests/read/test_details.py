"""Protocol evidence has the same values from Zeek, Suricata and ECS."""

import gzip
import json

import polars as pl
import pytest
from zeek import HOST, Logs

import stoutflow
from stoutflow.flows.events import DETAIL_SCHEMA, join_certificates, unpack_details
from stoutflow.flows.ledger import Ledger
from stoutflow.read.follow import Follower, FollowOptions
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader

SERVER, TIME, ISO_TIME = "10.0.0.9", 1_700_000_000.5, "2023-11-14T22:13:20.500000+0000"
JA3, JA4, SHA1 = "a1" * 16, "t13d1516h2_8daaf6152771_b1ff8ab2d16f", "b2" * 20
SUBJECT, ISSUER = r"CN=a.example,O=A\, Inc.,C=US", "CN=Root,C=US"
SHARE, DRSUAPI = r"\\dc\ADMIN$", "e3514235-4b06-11d1-ab04-00c04fc2dcd2"
ENDPOINTS = {"id.orig_h": HOST, "id.orig_p": 50000, "id.resp_h": SERVER, "id.resp_p": 88}
CONNECTION = {"proto": "tcp", "duration": 1.0, "conn_state": "SF"} | dict.fromkeys(
    ("orig_pkts", "resp_pkts", "orig_ip_bytes", "resp_ip_bytes"), 90
)
# By Zeek's log: the expected event, and Zeek's, Suricata's and ECS's fields
CASES = {
    "http": (
        {"kind": "http", "operation": "GET", "resource": '/a?b="c"', "status": "200", "agent": ""}
        | {"referrer": "b.example", "file_type": "application/x-dosexec"},
        {"trans_depth": 1, "method": "GET", "host": "a.example", "uri": '/a?b="c"'}
        | {"referrer": "https://B.example:8443/x", "user_agent": None, "request_body_len": 0}
        | {"status_code": 200, "resp_mime_types": ["application/x-dosexec"]},
        {"http": {"hostname": "a.example", "url": '/a?b="c"', "http_method": "GET", "status": 200}
         | {"http_refer": "https://B.example:8443/x"}
         | {"http_content_type": "application/x-msdownload"}},
        {"url.domain": "a.example", "url.original": '/a?b="c"', "http.request.method": "get"}
        | {"http.request.referrer": "https://B.example:8443/x", "http.response.status_code": 200}
        | {"zeek.http.trans_depth": 1, "zeek.http.resp_mime_types": ["application/x-dosexec"]},
    ),
    "ssl": (
        {"kind": "tls", "ja3": JA3, "ja4": JA4, "subject": SUBJECT, "issuer": ISSUER}
        | {"certificate_hash": SHA1},
        {"server_name": "a.example", "ja3": JA3, "ja4": JA4, "subject": SUBJECT, "issuer": ISSUER}
        | {"cert_chain_fps": [SHA1, "c3" * 20]},
        {"tls": {"sni": "a.example", "ja3": {"hash": JA3, "string": "771"}, "ja4": JA4}
         | {"subject": "C=US, O=A, Inc., CN=a.example", "issuerdn": "C=US, CN=Root"}
         | {"fingerprint": ":".join(["b2"] * 20)}},
        {"tls.client.server_name": "a.example", "tls.client.ja3": JA3, "tls.client.ja4": JA4}
        | {"tls.server.subject": SUBJECT, "tls.server.issuer": ISSUER}
        | {"tls.server.hash.sha1": SHA1.upper()},
    ),
    "ssh": (
        {"kind": "ssh", "agent": "SSH-2.0-Go", "succeeded": None},
        {"auth_attempts": 0, "client": "SSH-2.0-Go"},
        {"ssh": {"client": {"proto_version": "2.0", "software_version": "Go"}}},
        {"zeek.ssh.client": "SSH-2.0-Go"},
    ),
    "kerberos": (
        {"kind": "kerberos", "operation": "AS", "user": "ann", "succeeded": False}
        | {"status": "KDC_ERR_PREAUTH_FAILED", "resource": "krbtgt/A"},
        {"request_type": "AS", "client": "ann/A", "service": "krbtgt/A", "success": False}
        | {"error_msg": "KDC_ERR_PREAUTH_FAILED"},
        {"krb5": {"msg_type": "KRB_ERROR", "failed_request": "KRB_AS_REQ", "cname": "ann"}
         | {"error_code": "KDC_ERR_PREAUTH_FAILED", "sname": "krbtgt/A"}},
        {"zeek.kerberos.request_type": "AS", "zeek.kerberos.client": "ann/A"}
        | {"zeek.kerberos.service": "krbtgt/A", "zeek.kerberos.success": False}
        | {"zeek.kerberos.error.msg": "KDC_ERR_PREAUTH_FAILED"},
    ),
    "ntlm": (
        {"kind": "ntlm", "user": "ann", "workstation": "PC", "succeeded": False},
        {"username": "ann@a.example", "hostname": "PC", "success": False},
        {"smb": {"command": "SMB2_COMMAND_SESSION_SETUP", "status": "STATUS_LOGON_FAILURE"}
         | {"ntlmssp": {"domain": "A", "user": "ann", "host": "PC"}}},
        {"zeek.ntlm.username": "ann", "zeek.ntlm.hostname": "PC", "zeek.ntlm.success": False},
    ),
    "smb_mapping": (
        {"kind": "smb", "operation": "tree_connect", "resource": SHARE},
        {"path": SHARE, "share_type": "DISK"},
        {"smb": {"command": "SMB1_COMMAND_TREE_CONNECT_ANDX", "share": SHARE[1:]}},
        {"zeek.smb_mapping.path": SHARE, "zeek.smb_mapping.share_type": "DISK"},
    ),
    "smb_files": (
        {"kind": "smb", "operation": "write", "resource": rf"{SHARE}\a.exe"},
        {"action": "SMB::FILE_WRITE", "path": SHARE, "name": "a.exe"},
        {"smb": {"command": "SMB2_COMMAND_WRITE", "share": SHARE, "filename": r"\a.exe"}},
        {"zeek.smb_files.action": "SMB::FILE_WRITE", "zeek.smb_files.path": SHARE}
        | {"zeek.smb_files.name": "a.exe"},
    ),
    "dce_rpc": (
        {"kind": "rpc", "resource": "drsuapi", "operation": "DRSGetNCChanges"},
        {"endpoint": "drsuapi", "operation": "DRSGetNCChanges"},
        {"dcerpc": {"req": {"opnum": 3}, "interfaces": [{"uuid": DRSUAPI}]}},
        {"zeek.dce_rpc.endpoint": "drsuapi", "zeek.dce_rpc.operation": "DRSGetNCChanges"},
    ),
    "notice": (
        {"kind": "alert", "operation": "Signature", "resource": "Text"},
        {"note": "Signature", "msg": "Text"},
        {"alert": {"signature": "Signature", "category": "Text", "severity": 1}},
        {"event.kind": "alert", "rule.name": "Signature", "rule.category": "Text"},
    ),
}  # fmt: skip


def format_tsv(*rows):
    def format_value(value):
        if isinstance(value, bool):
            return "FT"[value]
        text = ",".join(value) if isinstance(value, list) else str(value)
        return "-" if value is None else text.replace("\\", "\\\\")

    lines = ("\t".join(map(format_value, row.values())) for row in rows)
    return "\n".join(["#separator \\x09", "\t".join(["#fields", *rows[0]]), *lines, ""])


def format_json(*rows):
    return "".join(json.dumps({k: v for k, v in r.items() if v is not None}) + "\n" for r in rows)


def build_zeek_row(fields):
    return {"ts": TIME, "uid": "C1", **ENDPOINTS, **fields}


def build_eve_event(fields, is_swapped=False):
    ends = [(HOST, 50000), (SERVER, 88)][:: -1 if is_swapped else 1]
    keys = ("src_ip", "src_port", "dest_ip", "dest_port")
    common = {"timestamp": ISO_TIME, "flow_id": 1, "event_type": next(iter(fields)), "tx_id": 0}
    return common | dict(zip(keys, (*ends[0], *ends[1]), strict=True)) | {"proto": "TCP"} | fields


def write_zeek_logs(directory, serialize, **logs):
    for kind, fields in {"conn": CONNECTION, **logs}.items():
        (directory / f"{kind}.log").write_text(serialize(build_zeek_row(fields)))
    return directory / "conn.log"


def write_eve_log(directory, *events):
    request = build_eve_event({"dns": {"type": "query", "rrname": "a.example"}})
    (directory / "eve.json").write_text(format_json(request, *events))
    return directory / "eve.json"


def list_details(batches):
    events = pl.concat(rows for table, rows in batches if table == "events").drop_nulls("details")
    events = join_certificates(unpack_details(events))
    return events.select("kind", "src_ip", "dst_ip", *DETAIL_SCHEMA).to_dicts()


def read_details(path):
    reader = LogReader(ReadOptions(names=True))
    events = list_details(reader.read_inputs([path]))
    assert not reader.status.ledger.warnings
    return events


def assert_event(events, expected):
    expected = expected | {"src_ip": HOST, "dst_ip": SERVER}
    assert [{key: event[key] for key in expected} for event in events] == [expected]


@pytest.mark.parametrize("log", CASES)
class TestSourcesAgree:
    @pytest.mark.parametrize("serialize", [format_tsv, format_json])
    def test_zeek_log_beside_conn_log(self, tmp_path, log, serialize):
        path = write_zeek_logs(tmp_path, serialize, **{log: CASES[log][1]})
        assert_event(read_details(path), CASES[log][0])

    def test_suricata(self, tmp_path, log):
        path = write_eve_log(tmp_path, build_eve_event(CASES[log][2], log == "kerberos"))
        assert_event(read_details(path), CASES[log][0])

    def test_ecs(self, tmp_path, log):
        common = {"@timestamp": ISO_TIME, "source.ip": HOST, "destination.ip": SERVER}
        common |= {"source.port": 50000, "destination.port": 88, "network.transport": "tcp"}
        flow = common | {"source.packets": 1, "source.bytes": 60}
        event = common | {"zeek.session_id": "C1"} | CASES[log][3]
        (tmp_path / "ecs.json").write_text(format_json(flow, event))
        assert_event(read_details(tmp_path / "ecs.json"), CASES[log][0])


def test_unlogged_header_is_null(tmp_path):
    request = {"trans_depth": 1, "method": "GET", "host": "a.example"}
    for serialize in (format_tsv, format_json):
        path = write_zeek_logs(tmp_path, serialize, http=request)
        assert_event(read_details(path), {"agent": None, "referrer": None})


def test_preauthentication_request_is_no_failed_login(tmp_path):
    fields = CASES["kerberos"][1] | {"error_msg": "KDC_ERR_PREAUTH_REQUIRED"}
    path = write_zeek_logs(tmp_path, format_tsv, kerberos=fields)
    assert_event(read_details(path), {"succeeded": None})


@pytest.mark.parametrize("serialize", [format_tsv, format_json])
def test_certificate_fields_come_from_x509_log(tmp_path, serialize):
    path = write_zeek_logs(tmp_path, serialize, ssl={"server_name": "a", "cert_chain_fps": [SHA1]})
    certificate = {"ts": TIME, "fingerprint": SHA1, "certificate.subject": SUBJECT}
    certificate |= {"certificate.issuer": ISSUER, "san.dns": ["*.a.example", "b.example"]}
    (tmp_path / "x509.log").write_text(serialize(certificate))
    expected = {"subject": SUBJECT, "issuer": ISSUER, "certificate_names": "a.example,b.example"}
    assert_event(read_details(path), expected)


def test_file_content_overrides_declared_type(tmp_path):
    request = {"http": {"hostname": "a.example", "http_content_type": "image/png"}}
    download = {"fileinfo": {"tx_id": 0, "magic": "PE32 executable (GUI)", "size": 9}}
    upload = {"fileinfo": {"tx_id": 0, "magic": "PDF document", "size": 70}}
    events = build_eve_event(request), build_eve_event(download, True), build_eve_event(upload)
    expected = {"file_type": "application/x-dosexec", "request_bytes": 70, "referrer": None}
    assert_event(read_details(write_eve_log(tmp_path, *events)), expected)


def test_request_takes_interface_of_its_bind(tmp_path):
    bind = {"dcerpc": {"request": "BIND", "interfaces": [{"uuid": DRSUAPI}]}}
    events = map(build_eve_event, (bind, {"dcerpc": {"req": {"opnum": 3}}}))
    assert_event(read_details(write_eve_log(tmp_path, *events)), CASES["dce_rpc"][0])


def test_small_files_are_concatenated(tmp_path):
    write_zeek_logs(tmp_path, format_tsv)
    for hour in range(3):
        row = build_zeek_row(CASES["ssh"][1] | {"ts": TIME + hour})
        (tmp_path / f"ssh.{hour}.log").write_text(format_tsv(row))
    assert [event["agent"] for event in read_details(tmp_path)] == ["SSH-2.0-Go"] * 3


def test_watch_follows_log_beside_conn_log(tmp_path):
    path = write_zeek_logs(tmp_path, format_json, ntlm=CASES["ntlm"][1])
    follower = Follower(FollowOptions([str(path)], ReadOptions(names=True)), [], Ledger())
    events = list_details([batch for batches in follower.poll() for batch in batches])
    follower.close()
    assert_event(events, CASES["ntlm"][0])


def test_malformed_detail_logs_change_nothing(tmp_path):
    directory = Logs().browse().write(tmp_path / "logs", kinds=["conn"])
    expected = stoutflow.scan(directory)
    row = build_zeek_row(CASES["ssh"][1])
    malformed = row | {"ts": "never"}, row | {"id.orig_h": "nowhere"}
    (directory / "ssh.log").write_text(format_tsv(row, *malformed) + "1\t2\n")
    (directory / "ntlm.log").write_text(format_json(build_zeek_row(CASES["ntlm"][1])) + '{"ts\n')
    text = format_tsv(*(build_zeek_row(CASES["kerberos"][1] | {"ts": TIME + n}) for n in range(99)))
    (directory / "kerberos.log.gz").write_bytes(gzip.compress(text.encode())[:-20])
    report = stoutflow.scan(directory)
    assert not report.input.warnings
    assert (report.hosts, report.period) == (expected.hosts, expected.period)
    assert report.blind_spots == expected.blind_spots
