"""Kerberos, NTLM, SMB and RPC events from synthetic captures, checked against tshark."""

import random
import struct
from uuid import UUID

import polars as pl
import pytest
from packets import CLIENT, SERVER, add_ethernet, build_pcap, build_tcp_session, build_udp
from wireshark import run_tshark

import stoutflow
from stoutflow.flows.events import unpack_details
from stoutflow.meter import windows_parsers
from stoutflow.meter.packets import packets_of
from stoutflow.meter.windows import WindowsExtractor

SVCCTL = "367abb81-9844-35f1-ad32-98f038001003"
DRSUAPI = "e3514235-4b06-11d1-ab04-00c04fc2dcd2"
NDR = "8a885d04-1ceb-11c9-9fe8-08002b104860"
LOGON_FAILURE, MORE_PROCESSING = 0xC000006D, 0xC0000016
SHARE, FILE_ID = r"\\server\ADMIN$", bytes(range(16))
FIELDS = ("kind", "operation", "resource", "status", "succeeded", "user", "workstation", "cipher")


def encode_text(text):
    return text.encode("utf-16-le")


def add_length(message):
    return struct.pack(">I", len(message)) + message


def build_der(tag, *parts):
    body = b"".join(parts)
    length = bytes([len(body)]) if len(body) < 128 else b"\x82" + struct.pack(">H", len(body))
    return bytes([tag]) + length + body


def build_sequence(fields):
    def encode_value(value):
        return build_der(2, bytes([value])) if isinstance(value, int) else value

    return build_der(0x30, *(build_der(0xA0 | n, encode_value(v)) for n, v in fields.items()))


def build_principal(name):
    parts = (build_der(0x1B, part.encode()) for part in name.split("/"))
    return build_sequence({0: 1, 1: build_der(0x30, *parts)})


REALM = build_der(0x1B, b"EXAMPLE.TEST")


def build_as_request(user):
    body = {0: build_der(3, bytes(5)), 1: build_principal(user), 2: REALM}
    body |= {3: build_principal("krbtgt/EXAMPLE.TEST"), 7: 1, 8: build_der(0x30, b"\2\1\x12")}
    return build_der(0x6A, build_sequence({1: 5, 2: 10, 4: build_sequence(body)}))


def build_kerberos_error(code):
    fields = {0: 5, 1: 30, 4: build_der(0x18, b"20240101000000Z"), 5: 1, 6: code, 9: REALM}
    return build_der(0x7E, build_sequence(fields | {10: build_principal("krbtgt/EXAMPLE.TEST")}))


def build_tgs_reply(service, cipher):
    def build_encrypted_part(cipher):
        return build_sequence({0: cipher, 2: build_der(4, bytes(1000))})

    ticket = {0: 5, 1: REALM, 2: build_principal(service), 3: build_encrypted_part(cipher)}
    fields = {0: 5, 1: 13, 3: REALM, 4: build_principal("alice")}
    fields |= {5: build_der(0x61, build_sequence(ticket)), 6: build_encrypted_part(18)}
    return build_der(0x6D, build_sequence(fields))


def build_ntlm(user):
    header, payload = b"NTLMSSP\0\3\0\0\0", b""
    for value in (bytes(24), bytes(24), *map(encode_text, ("EXAMPLE", user, "DESK1")), b""):
        header += struct.pack("<HHI", len(value), len(value), 64 + len(payload))
        payload += value
    return header + struct.pack("<I", 0x201) + payload


def build_rpc(pdu_type, body, order="<"):
    header = bytes([5, 0, pdu_type, 3, 0x10 * (order == "<"), 0, 0, 0])
    return header + struct.pack(order + "HHI", 16 + len(body), 0, 1) + body


def build_bind(uuid, order="<"):
    interface, syntax = (UUID(u).bytes_le if order == "<" else UUID(u).bytes for u in (uuid, NDR))
    context = struct.pack(order + "HBx16sI16sI", 0, 1, interface, 2, syntax, 2)
    return build_rpc(11, struct.pack(order + "HHIB3x", 4280, 4280, 0, 1) + context, order)


def build_call(number, order="<"):
    return build_rpc(0, struct.pack(order + "IHH", 40, 0, number) + bytes(40), order)


def build_smb2(command, body, status=None, next_offset=0):
    """A `status` makes it a response. The message id is the command."""
    fields = (64, status or 0, command, status is not None, next_offset, command, 7, 9)
    return struct.pack("<4sH2xIH2xIIQ4xIQ16x", b"\xfeSMB", *fields) + body


def build_smb2_create(name):
    return struct.pack("<H42xHH8x", 57, 120, 2 * len(name)) + encode_text(name)


def build_smb2_write(data, offset=0):
    return build_smb2(9, struct.pack("<HHIQ16s16x", 49, 112, len(data), offset, FILE_ID) + data)


def build_smb2_login(user, status):
    token = build_ntlm(user)
    request = build_smb2(1, struct.pack("<H10xHH8x", 25, 88, len(token)) + token)
    return [add_length(request), add_length(build_smb2(1, b"\x09" + bytes(8), status))]


def build_smb2_messages():
    created = build_smb2(5, struct.pack("<H62x16s8x", 89, FILE_ID), 0)
    written = build_smb2(9, b"\x11" + bytes(15), 0)
    call = build_call(12)
    control = struct.pack("<H2xI16sII24x", 57, 0x11C017, FILE_ID, 120, len(call)) + call
    messages = [
        build_smb2(3, struct.pack("<H2xHH", 9, 72, 2 * len(SHARE)) + encode_text(SHARE)),
        build_smb2(3, b"\x10\0\1" + bytes(13), 0),
        *(build_smb2(5, build_smb2_create("tool.exe")), created),
        *(build_smb2_write(bytes(5000)), written, build_smb2_write(bytes(5000), 5000), written),
        *(build_smb2_write(build_bind(SVCCTL)), written, build_smb2(11, control)),
    ]
    return build_smb2_login("alice", 0) + [add_length(message) for message in messages]


def build_smb1(command, words, data=b"", status=None):
    flags = 0x80 * (status is not None)
    header = struct.pack("<4sBIBH12xH4xH", b"\xffSMB", command, status or 0, flags, 0x4001, 7, 1)
    return add_length(
        header + bytes([len(words) // 2]) + words + struct.pack("<H", len(data)) + data
    )


def build_smb1_messages():
    last, bind, call = b"\xff\0\0\0", build_bind(SVCCTL), build_call(12)
    write = last + struct.pack("<H14xHH", 3, len(bind), 59)
    transaction = struct.pack("<2xH18xHHBxHH", len(call), len(call), 74, 2, 0x26, 3)
    return [
        build_smb1(0x73, last + struct.pack("<10xHH8x", 2, 0), b"pwalice\0EXAMPLE\0"),
        build_smb1(0x73, last + bytes(2), status=0),
        build_smb1(0x75, last + struct.pack("<2xH", 1), b"\0\\\\server\\IPC$\0?????\0"),
        build_smb1(0x75, last + bytes(2), b"IPC\0", 0),
        build_smb1(0xA2, last + struct.pack("<xH41x", 7), b"\\svcctl\0"),
        build_smb1(0xA2, last + struct.pack("<xH61x", 3), status=0),
        *(build_smb1(0x2F, write, bind), build_smb1(0x2F, last + bytes(8), status=0)),
        build_smb1(0x25, transaction, b"\\PIPE\\\0" + call),
    ]


KERBEROS_MESSAGES = [build_as_request("bob"), build_kerberos_error(24)]
KERBEROS_MESSAGES += [build_as_request("bob"), build_tgs_reply("MSSQLSvc/db:1433", 23)]
# By protocol: the port, the messages, and each event's fields that are not null.
SESSIONS = {
    "kerberos": (88, [add_length(message) for message in KERBEROS_MESSAGES], [
        ("kerberos", "AS", "krbtgt/EXAMPLE.TEST", "KDC_ERR_PREAUTH_FAILED", False, "bob"),
        ("kerberos", "TGS", "MSSQLSvc/db:1433", True, "alice", "rc4-hmac"),
    ]),
    "smb2": (445, build_smb2_messages(), [
        ("ntlm", "STATUS_SUCCESS", True, "alice", "DESK1"),
        ("smb", "tree_connect", SHARE),
        ("smb", "create", SHARE + r"\tool.exe"),
        ("smb", "write", SHARE + r"\tool.exe"),
        ("rpc", "CreateServiceW", "svcctl"),
    ]),
    "smb1": (445, build_smb1_messages(), [
        ("smb", "session_setup", "STATUS_SUCCESS", True, "alice"),
        ("smb", "tree_connect", r"\\server\IPC$"),
        ("smb", "create", r"\svcctl"),
        ("rpc", "CreateServiceW", "svcctl"),
    ]),
    "rpc": (49667, [build_bind(DRSUAPI), b"", build_call(3)], [
        ("rpc", "DRSGetNCChanges", "drsuapi"),
    ]),
}  # fmt: skip


@pytest.fixture
def extract_events(tmp_path):
    def extract(frames, **options):
        (tmp_path / "capture").write_bytes(build_pcap(frames, **options))
        batches = []
        extractor = WindowsExtractor(batches.append)
        for block in packets_of([tmp_path / "capture"]):
            extractor.add(block)
        extractor.flush()
        if not batches:
            return []
        events = unpack_details(pl.concat(batches))
        if not options:
            assert set(events.select("src_ip", "dst_ip").rows()) == {(CLIENT, SERVER)}
        return [tuple(v for v in row if v is not None) for row in events.select(FIELDS).rows()]

    return extract


@pytest.mark.parametrize("mss", [1460, 97, 24])
@pytest.mark.parametrize("protocol", SESSIONS)
def test_events_do_not_depend_on_segment_size(extract_events, protocol, mss):
    port, messages, expected = SESSIONS[protocol]
    frames = build_tcp_session(0, messages, dport=port, mss=mss, isn=2**32 - 200)
    assert extract_events(frames) == expected


@pytest.mark.parametrize("protocol", SESSIONS)
def test_retransmissions_give_no_events(extract_events, protocol):
    port, messages, expected = SESSIONS[protocol]
    frames = build_tcp_session(0, messages, dport=port)
    assert extract_events(frames + [(at + 5, frame) for at, frame in frames]) == expected


@pytest.mark.parametrize(
    ("protocol", "expected"),
    [
        ("kerberos", {"kerberos.error_code": "24", "kerberos.SNameString": "MSSQLSvc,db:1433"}),
        ("smb2", {"ntlmssp.auth.username": "alice", "ntlmssp.auth.hostname": "DESK1"}),
        ("smb2", {"smb2.tree": SHARE, "smb2.filename": "tool.exe"}),
        ("smb1", {"smb.account": "alice", "smb.file": r"\svcctl", "dcerpc.opnum": "12"}),
        ("rpc", {"dcerpc.cn_bind_to_uuid": DRSUAPI, "dcerpc.opnum": "3"}),
    ],
)
def test_tshark_reads_the_same_fields(tmp_path, protocol, expected):
    port, messages, _ = SESSIONS[protocol]
    (tmp_path / "capture").write_bytes(build_pcap(build_tcp_session(0, messages, dport=port)))
    options = [part for name in expected for part in ("-e", name)]
    text = run_tshark(tmp_path / "capture", "-T", "fields", *options).replace("\\\\", "\\")
    assert {value.replace("\\\\", "\\") for value in expected.values()} <= set(text.split())


def test_kerberos_over_udp(extract_events):
    request, error = KERBEROS_MESSAGES[:2]
    packets = [
        build_udp(CLIENT, 5000, SERVER, 88, request),
        build_udp(SERVER, 88, CLIENT, 5000, error),
    ]
    assert extract_events(add_ethernet(enumerate(packets))) == SESSIONS["kerberos"][2][:1]


def test_login_without_response_has_no_result(extract_events):
    frames = build_tcp_session(0, build_smb2_login("EXAMPLE\\bob", MORE_PROCESSING), dport=445)
    assert extract_events(frames) == [("ntlm", "bob", "DESK1")]


def test_unknown_interface_in_big_endian_order(extract_events):
    uuid = "01234567-89ab-cdef-0123-456789abcdef"
    frames = build_tcp_session(0, [build_bind(uuid, ">") + build_call(7, ">")], dport=5000)
    assert extract_events(frames) == [("rpc", "7", uuid)]


def test_compounded_request_after_a_long_write(extract_events):
    compound = build_smb2(5, build_smb2_create("a.md"), next_offset=128)
    compound += build_smb2(5, build_smb2_create("b.md"))
    stream = add_length(build_smb2_write(bytes(30_000), 1)) + add_length(compound)
    expected = [("smb", "create", "a.md"), ("smb", "create", "b.md")]
    assert extract_events(build_tcp_session(0, [stream], dport=445)) == expected


def test_truncated_ticket_keeps_its_service_and_cipher(extract_events):
    port, messages, expected = SESSIONS["kerberos"]
    assert extract_events(build_tcp_session(0, messages, dport=port), snap=256) == expected


@pytest.mark.parametrize("protocol", SESSIONS)
def test_mutated_messages_do_not_affect_the_next_connection(extract_events, protocol):
    (port, messages, expected), rng, frames = SESSIONS[protocol], random.Random(0), []

    def mutate(message):
        data = bytearray(message[: rng.choice([2000, 2000, rng.randrange(200)])])
        for _ in range(rng.randrange(6) * bool(data)):
            data[rng.randrange(min(len(data), 200))] = rng.choice([0, 128, 255, rng.randrange(256)])
        return bytes(data)

    for index in range(400):
        options = {"dport": port, "sport": 2000 + index, "mss": rng.choice([200, 1460])}
        frames += build_tcp_session(index, [mutate(message) for message in messages], **options)
    mutated_events = extract_events(frames, snap=2000)
    events = extract_events(frames + build_tcp_session(500, messages, dport=port), snap=2000)
    assert sorted(events, key=str) == sorted(mutated_events + expected, key=str)


def test_bounded_dict_evicts_the_oldest_item():
    table = windows_parsers.BoundedDict(2)
    for key in "abac":
        table[key] = 1
    assert list(table) == ["a", "c"]


@pytest.mark.parametrize(("status", "expected"), [(LOGON_FAILURE, [("T1110.003",)]), (0, [])])
def test_scan_finds_spraying_in_a_capture(tmp_path, status, expected):
    endpoints, frames = {"client": "10.0.0.5", "server": "10.0.0.6", "dport": 445}, []
    for index in range(12):
        messages = build_smb2_login(f"user{index}", status)
        frames += build_tcp_session(20 * index, messages, sport=50000 + index, **endpoints)
    (tmp_path / "capture").write_bytes(build_pcap(frames))
    findings = [
        item for host in stoutflow.scan(tmp_path / "capture").hosts for item in host.evidence
    ]
    assert [item.techniques for item in findings if item.score >= 0.5] == expected
