"""The decoder, on synthetic datagrams."""

import gc
import json
import random
import tracemalloc
from ipaddress import ip_address

import pytest
from datagrams import (
    BASIC_FIELDS,
    FIVE_TUPLE_FIELDS,
    REVERSE,
    UPTIME,
    VARIABLE,
    build_basic_record,
    build_message,
    build_record,
    build_set,
    build_template,
    export_flows,
    generate_flows,
)
from packets import (
    CLIENT,
    SERVER,
    T0,
    add_ethernet,
    build_ip,
    build_pcap,
    build_tcp_session,
    build_udp,
)

from stoutflow.errors import InputError
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import RECORD_SCHEMA, START_SECONDS
from stoutflow.meter.netflow import Datagram, Decoder, exporters

ROUTER = "203.0.113.1"
FLOW = (CLIENT, SERVER, 50000, 443, 6)
NTP = T0 + 2_208_988_800
each_template_version = pytest.mark.parametrize("version", [9, 10])


class DecoderDriver:
    def __init__(self):
        self.decoder, self.ledger = Decoder(), Ledger()

    def __call__(self, *payloads, exporter=ROUTER, port=2055, arrival=T0):
        datagrams = (Datagram(exporter, port, arrival, payload) for payload in payloads)
        return self.decoder.decode(datagrams, self.ledger)

    def __getitem__(self, name):
        return self.decoder.counts()[name]

    def send_record(self, version, fields, *values, **header):
        sets = build_template(version, fields), build_set(256, build_record(fields, *values))
        return self(build_message(version, *sets, **header))


@pytest.fixture
def decode():
    return DecoderDriver()


@pytest.mark.parametrize("version", [5, 9, 10])
def test_each_version_decodes_sent_flows(decode, version):
    flows = generate_flows(40_000)
    records = decode(*export_flows(version, flows))
    assert records.schema == RECORD_SCHEMA
    assert [int(ip_address(text)) for text in records["src_ip"][::97]] == list(flows["src"][::97])
    for column, name in (("src_port",) * 2, ("src_bytes", "bytes"), ("packets",) * 2):
        assert records[column].to_list() == flows[name].tolist()
    assert (
        records["start"].dt.epoch("ms") - (T0 * 1000 - UPTIME) == flows["first"].astype(int)
    ).all()
    assert decode.ledger == Ledger()


@pytest.mark.parametrize(
    ("version", "fields", "values", "header", "estimated_count"),
    [
        (9, [(22, 4), (21, 4)], (UPTIME - 5000, UPTIME - 3000), {}, 0),
        (9, [(22, 4), (21, 4)], (2**32 - 1000, 1000), {"uptime": 4000}, 0),
        (9, [(22, 4), (21, 4)], (2**32 - 4000, 2**32 - 2000), {"uptime": 1000}, 0),
        (9, [(152, 8), (323, 8)], ((T0 - 5) * 1000, (T0 - 3) * 1000), {}, 0),
        (10, [(150, 4), (151, 4)], (T0 - 5, T0 - 3), {}, 0),
        (10, [(152, 8), (161, 4)], ((T0 - 5) * 1000, 2000), {}, 0),
        (10, [(153, 8), (162, 4)], ((T0 - 3) * 1000, 2_000_000), {}, 0),
        (10, [(154, 8), (155, 8)], (NTP - 5 << 32, NTP - 3 << 32), {}, 0),
        (10, [(156, 8), (157, 8)], (NTP - 5 << 32, NTP - 3 << 32), {}, 0),
        (10, [(158, 4), (159, 4)], (5_000_000, 3_000_000), {}, 0),
        (10, [(22, 4), (21, 4), (160, 8)], (1000, 3000, (T0 - 6) * 1000 - 2**32), {}, 0),
        (10, [(152, 8), (150, 4), (151, 4)], (0, T0 - 5, T0 - 3), {}, 0),
        (10, [(22, 4), (21, 4)], (2**32 - 1000, 1000), {"exported": T0 - 3}, 1),
        (10, [(150, 4), (151, 4)], (95, 97), {"exported": 100}, 1),  # a clock that was never set
    ],
)
def test_time_field_variants(decode, version, fields, values, header, estimated_count):
    records = decode.send_record(version, FIVE_TUPLE_FIELDS + fields, *FLOW, *values, **header)
    assert records.select(START_SECONDS, "duration").row(0) == (T0 - 5, 2)
    assert decode["records_dated_by_export"] == estimated_count


@pytest.mark.parametrize("time", [None, 0, T0, 2**63 - 1, 2**64 - 1])
def test_implausible_time_falls_back_to_export_time(decode, time):
    fields, values = ([], []) if time is None else ([(152, 8)], [time])
    records = decode.send_record(9, FIVE_TUPLE_FIELDS + fields, *FLOW, *values)
    assert records.select(START_SECONDS, "duration").row(0) == (T0, 0)
    assert decode["records_dated_by_export"] == len(decode.ledger.warnings) == 1


def test_v9_clock_truncation_does_not_shift_flows(decode):
    fields = [*FIVE_TUPLE_FIELDS, (22, 4)]
    first = decode.send_record(9, fields, *FLOW, 500, uptime=1000)
    second = decode.send_record(9, fields, *FLOW, 500, uptime=1900)
    assert first["start"][0] == second["start"][0]


def test_options_set_boot_time_and_sampling_rate(decode):
    fields = [(149, 4), (160, 8), (305, 4), (306, 4)]
    options = build_set(300, build_record(fields, 0, (T0 - 60) * 1000, 1, 99))
    assert decode(
        build_message(10, build_template(10, fields, 300, options=True), options)
    ).is_empty()
    records = decode.send_record(10, [*BASIC_FIELDS, (22, 4)], *FLOW, 300, 5, 10_000, sequence=1)
    assert records.select(START_SECONDS, "src_bytes").row(0) == (T0 - 50, 30_000)
    assert (decode["sampling_rate"], decode["option_records"]) == (100, 1)
    assert ["1 packet in 100" in warning for warning in decode.ledger.warnings] == [True]


def test_variable_reduced_and_enterprise_fields(decode):
    fields = [
        (82, VARIABLE),
        (8, 4, 9),
        *FIVE_TUPLE_FIELDS,
        (1, VARIABLE, 9),
        (1, 3),
        (2, 1),
        (210, 0),
    ]
    records = [
        build_record(fields, b"x" * size, ROUTER, *FLOW, b"y" * size, 70_000 + size, 9, 0)
        for size in (0, 254, 255, 700)
    ]
    actual = decode(
        build_message(10, build_template(10, fields), build_set(256, *records, bytes(3)))
    )
    assert actual.select("src_ip", "src_bytes", "packets").rows() == [
        (CLIENT, 70_000 + size, 9) for size in (0, 254, 255, 700)
    ]


def test_biflow_is_one_flow(decode):
    fields = [*BASIC_FIELDS, (6, 2), (1, 8, REVERSE), (2, 8, REVERSE), (6, 1, REVERSE)]
    flows = join_records(decode.send_record(10, fields, *FLOW, 60, 1, 0x102, 40, 1, 0x14))
    assert flows.select("src_bytes", "dst_bytes", "packets", "outcome").row(0) == (
        60,
        40,
        2,
        "refused",
    )


def test_firewall_events_join_into_one_flow_from_initiator(decode):
    endpoints, event_fields = (
        (CLIENT, SERVER, 80, 50000, 6),
        [*FIVE_TUPLE_FIELDS, (152, 8), (233, 1)],
    )
    counter_fields = [*event_fields, (231, 4), (232, 4)]
    events = (
        build_record(counter_fields, *endpoints, T0 * 1000, event, 10, 200) for event in (5, 2)
    )
    created = build_set(256, build_record(event_fields, *endpoints, T0 * 1000, 1))
    sets = (
        build_template(9, event_fields),
        build_template(9, counter_fields, 257),
        created,
        build_set(257, *events),
    )
    flows = join_records(decode(build_message(9, *sets)))
    assert flows.select("src_ip", "src_bytes", "dst_bytes", "packets").rows() == [
        (CLIENT, 10, 200, None)
    ]


@pytest.mark.parametrize(
    ("fields", "values"),
    [([(11, 2)], [0x303]), ([(11, 2), (32, 2)], [0, 0x303]), ([(176, 1), (177, 1)], [3, 3])],
)
def test_icmp_type_and_code(decode, fields, values):
    records = decode.send_record(9, [(8, 4), (12, 4), (4, 1), *fields], CLIENT, SERVER, 1, *values)
    assert records.select("proto", "src_port", "dst_port").row(0) == ("icmp", 3, 3)


@each_template_version
def test_templates_are_scoped_by_exporter_and_domain(decode, version):
    decode(build_message(version, build_template(version, BASIC_FIELDS)))
    data = build_set(256, build_basic_record())
    assert decode(build_message(version, data), exporter="203.0.113.2").is_empty()
    assert decode(
        build_message(version, data, domain=1), build_message(19 - version, data)
    ).is_empty()
    assert decode(build_message(version, data), port=1).height == 1
    decode(
        build_message(version, build_template(version, [*FIVE_TUPLE_FIELDS, (2, 4), (1, 4)])),
        port=2,
    )
    assert [decode(build_message(version, data), port=p)["src_bytes"][0] for p in (2055, 2)] == [
        300,
        5,
    ]


@each_template_version
def test_pending_sets_await_template_until_timeout(decode, version):
    assert decode(
        build_message(version, build_set(256, build_basic_record(1))), arrival=T0 - 7200
    ).is_empty()
    assert decode(
        build_message(
            version, build_set(256, build_basic_record(2)), build_set(257, build_basic_record(3))
        )
    ).is_empty()
    assert decode(build_message(version, build_template(version, BASIC_FIELDS)))[
        "src_port"
    ].to_list() == [2]
    decode.decoder.finish(decode.ledger)
    assert (decode.ledger.skipped, decode["sets_held"]) == (2, 0)


@pytest.mark.parametrize("withdrawal", [[], [build_template(10, [])], [build_template(10, [], 2)]])
def test_template_redefinition_and_withdrawal(decode, withdrawal):
    data, swapped = (
        build_set(256, build_basic_record()),
        build_template(10, [*FIVE_TUPLE_FIELDS, (2, 4), (1, 4)]),
    )
    records = decode(
        build_message(10, build_template(10, BASIC_FIELDS), data, *withdrawal, data, swapped, data)
    )
    assert records["src_bytes"].to_list() == [300, 5 if withdrawal else 300, 5]
    assert (decode["templates_withdrawn"], decode["templates_redefined"]) == (
        len(withdrawal),
        not withdrawal,
    )


@pytest.mark.parametrize("version", [5, 9, 10])
def test_sequence_gaps_are_counted(decode, version):
    sent = list(export_flows(version, generate_flows(280)))
    decode(*sent[:3], *sent[5:8], sent[3], *sent[8:], *sent)  # two lost, one late, then a restart
    assert (decode["sequence_gaps"], decode["datagrams_late"]) == (1, 2)
    assert (decode["datagrams_missed"], decode["records_missed"]) == (
        (2, 0) if version == 9 else (0, 56)
    )


def test_invalid_records_are_skipped(decode):
    wide_fields = [*FIVE_TUPLE_FIELDS, (1, 8)]
    sets = [
        *(
            build_template(10, BASIC_FIELDS),
            build_set(256, bytes(21)),
            build_set(256, build_basic_record(), build_basic_record()[:9]),
        ),
        *(
            build_template(10, wide_fields, 257),
            build_set(257, build_record(wide_fields, *FLOW, 2**64 - 1)),
        ),
        *(
            build_template(10, [(1, 4)], 258),
            build_set(258, b"abcd"),
            build_template(10, [(1, 0)], 259),
        ),
    ]
    assert decode(build_message(10, *sets), b"", b"\0\x07" + bytes(70)).is_empty()
    names = (
        "records_not_flows sets_not_fitting records_absurd templates_malformed datagrams_malformed"
    )
    assert [decode[name] for name in names.split()] == [2, 1, 1, 1, 2]
    assert decode.ledger.skipped == 7


def test_snapshot_restores_templates(decode):
    first, second = export_flows(10, generate_flows(56))
    decode(first)
    saved, restarted = json.dumps(decode.decoder.exporters.snapshot()), DecoderDriver()
    restarted.decoder.exporters.restore(json.loads(saved))
    assert restarted(second, port=1).equals(decode(second))
    for corrupt in (None, {}, [], json.loads(saved.replace("[8, 4]", "[8, -4]"))):
        with pytest.raises(InputError, match="damaged"):
            Decoder().exporters.restore(corrupt)


@pytest.mark.parametrize("many_exporters", [False, True])
def test_memory_is_bounded_under_flood(monkeypatch, many_exporters):
    for name in ("MAX_TEMPLATE_BYTES", "MAX_DOMAIN_BYTES", "MAX_PENDING_BYTES"):
        monkeypatch.setattr(exporters, name, 1 << 18)
    decode, sizes = DecoderDriver(), []
    decode(
        build_message(10, build_template(10, BASIC_FIELDS), build_set(256, build_basic_record()))
    )

    def generate_flood(numbers):
        for number in numbers:
            payload = build_message(
                10, build_template(10, BASIC_FIELDS), build_set(999, bytes(400)), domain=number
            )
            yield Datagram(str(ip_address(number if many_exporters else 1)), 1, T0, payload)
            if many_exporters and number % 20 == 0:  # recent use prevents eviction
                yield Datagram(ROUTER, 2055, T0, build_message(10, build_set(256)))

    tracemalloc.start()
    for numbers in (range(400), range(400, 1200)):
        decode.decoder.decode(generate_flood(numbers), decode.ledger)
        gc.collect()  # empties the free lists too
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] < min(1.2 * sizes[0], 4 << 18)
    assert (
        min(decode[n] for n in ("templates_evicted", "domains_evicted", "sets_without_template"))
        > 900
    )
    assert decode(build_message(10, build_set(256, build_basic_record()))).height == 1


@pytest.mark.parametrize("version", [5, 9, 10])
def test_truncated_datagram_yields_no_flow(decode, version):
    (payload,) = export_flows(version, generate_flows(5))
    assert decode(*(payload[:size] for size in range(len(payload)))).is_empty()


@pytest.mark.parametrize("version", [5, 9, 10])
def test_one_corrupt_byte_alters_at_most_one_flow(decode, version):
    first, second = export_flows(version, generate_flows(34))
    columns = ["src_ip", "dst_ip", "src_port", "dst_port", "src_bytes"]
    decode(first)
    expected, rng = set(decode(second).select(columns).rows()), random.Random(version)
    for offset in [*range(28), *rng.choices(range(len(second)), k=60)]:
        changed = bytearray(second)
        changed[offset] ^= rng.randrange(1, 256)
        actual = decode(bytes(changed)).select(columns).rows()
        assert len(actual) <= 6
        is_sampling_rate = version == 5 and offset in (22, 23)
        assert len(set(actual) - expected) <= (offset >= 20) or is_sampling_rate


def build_export_frames(payloads):
    return add_ethernet(
        (n, build_udp(ROUTER, 2055, SERVER, 9999, data)) for n, data in enumerate(payloads)
    )


def test_export_capture_yields_exported_flows(metered):
    frames = build_export_frames(export_flows(9, generate_flows(280)))
    arp = (0, bytes(12) + b"\x08\x06" + bytes(46))
    flows, ledger = metered(build_pcap([arp, *frames[:5]]), build_pcap(frames[5:]))
    assert (flows.height, ledger.used, ledger.skipped) == (280, 280, 1)
    assert [(s.format, s.records) for s in ledger.sources] == [("NetFlow capture", 140)] * 2


def test_fragmented_exports_are_reassembled(metered):
    (payload,) = export_flows(10, generate_flows(28))
    body = build_udp(ROUTER, 2055, SERVER, 9999, payload)[20:]
    fragments = [
        (0, build_ip(ROUTER, SERVER, 17, body[at : at + 512], name=name, offset=at, more=at < 1024))
        for name, at in ((7, 512), (7, 1024), (8, 0), (7, 0))
    ]
    flows, ledger = metered(build_pcap(add_ethernet(fragments)))
    assert (flows.height, ledger.skipped) == (28, 1)


def test_capture_of_mostly_other_traffic_is_metered(metered):
    flows, ledger = metered(
        build_pcap(build_export_frames(export_flows(5, generate_flows(84))) + build_tcp_session(1))
    )
    assert sorted(flows["dst_port"]) == [80, 9999]
    assert ledger.sources[0].format == "capture"


@pytest.mark.parametrize(("collector", "metered_ports"), [("10.0.0.2", []), (SERVER, [9999])])
def test_export_capture_tolerates_other_packets(metered, collector, metered_ports):
    sent = [
        build_udp("10.0.0.1", 2055, collector, 9999, data)
        for data in export_flows(9, generate_flows(280))
    ]
    sent.insert(3, build_udp("10.0.0.1", 123, "10.0.0.3", 123, bytes(48)))
    flows, ledger = metered(build_pcap(add_ethernet(enumerate(sent))))
    assert sorted(flows["dst_port"]) == [123, *[443] * 280, *metered_ports]
    assert ledger.sources[0].format == "NetFlow capture"


def test_udp_with_netflow_prefix_is_metered(metered):
    assert metered(build_pcap(build_export_frames([b"\0\x09" + b"query" * 9])))[0][
        "dst_port"
    ].to_list() == [9999]


def test_capture_without_templates_raises_error(metered):
    with pytest.raises(InputError, match="templates that have not been seen"):
        metered(
            build_pcap(
                build_export_frames([build_message(9, build_set(256, build_basic_record()))])
            )
        )
