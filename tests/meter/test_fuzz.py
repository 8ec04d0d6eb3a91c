"""Mutated captures: no crash, and every packet accounted for. STOUTFLOW_FUZZ sets the rounds."""

import io
import os
import random

import numpy as np
from encapsulations import ENCAPSULATIONS
from packets import (
    CLIENT,
    SERVER,
    build_icmp,
    build_ip,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
    build_tcp,
    build_udp,
)

from stoutflow.files.inputs import Input
from stoutflow.files.streams import Stream
from stoutflow.flows.join import join_records
from stoutflow.flows.ledger import Ledger, ReadContext
from stoutflow.meter.layout import DECODED
from stoutflow.meter.meter import Meter
from stoutflow.meter.packets import count_skipped_packets, read_packets

ROUND_COUNT = int(os.environ.get("STOUTFLOW_FUZZ", "300"))
V6 = "fd00::1", "fd00::2"
PACKETS = [
    build_tcp(CLIENT, 50000, SERVER, 80, 2),
    build_udp(V6[0], 5000, V6[1], 53, bytes(8), more=True),
    build_ip(*V6, 17, bytes(8), offset=16),
    build_ip(*V6, 0, bytes([51, 0, *bytes(6), 6, 1, *bytes(30)])),
    build_icmp(CLIENT, SERVER, 8),
]
FRAMES = [
    (n, encapsulate(p), n)
    for n, (_, encapsulate) in enumerate(ENCAPSULATIONS.values())
    for p in PACKETS
]
INTERFACES = [(link_type, 6) for link_type, _ in ENCAPSULATIONS.values()]
BOUNDARY_VALUES = [
    bytes(4),
    b"\xff" * 4,
    b"\x7f\xff\xff\xff",
    b"\0\0\0\1",
    b"\1\0\0\0",
    b"\n\r\r\n",
    b"\xff",
]


def mutate_bytes(rng, content, mutation_count):
    content = bytearray(content)
    for _ in range(mutation_count):
        offset, new = (
            rng.randrange(len(content)),
            rng.choice([*BOUNDARY_VALUES, *[rng.randbytes(1)] * 9]),
        )
        content[offset : offset + (len(new) if rng.random() < 0.9 else rng.randrange(8))] = new
    return bytes(content[: rng.randrange(len(content))] if rng.random() < 0.3 else content)


def generate_captures():
    rng = random.Random(0)
    simple = build_pcapng_block(3, b"\x36\0\0\0" + FRAMES[0][1])
    files = [
        build_pcapng(FRAMES, interfaces=INTERFACES) + simple,
        build_pcapng(FRAMES, interfaces=INTERFACES, order=">"),
        build_pcap([frame[:2] for frame in FRAMES[:30]]) * 2,
    ]
    for _ in range(ROUND_COUNT):
        yield mutate_bytes(rng, rng.choice(files), rng.randrange(1, 20))
        # Valid records, so that every frame is decoded. The last frame ends at the buffer's end.
        frames = [(t, mutate_bytes(rng, frame, rng.randrange(3)), n) for t, frame, n in FRAMES]
        yield build_pcapng(frames, interfaces=INTERFACES)
        time, frame, interface_id = rng.choice(frames)
        yield build_pcap(
            [(time, frame[: rng.randrange(100)])], link_type=INTERFACES[interface_id][0]
        )


def test_mutated_captures_account_for_every_packet():
    meter, context, read_count = Meter(max_flows=256), ReadContext("fuzz", Ledger()), 0
    for content in generate_captures():
        for block in read_packets(Stream(io.BytesIO(content), Input(None))):
            rows = block.packets[block.packets["status"] == DECODED]
            end = rows["frame"] + rows["captured"]
            assert (end <= len(block.data)).all()
            assert (np.maximum(rows["transport"], rows["ip"] + 20) <= end).all()
            assert (rows["payload"] + rows["payload_captured"] <= end).all()
            read_count += len(block.packets)
            count_skipped_packets(block, context)
            meter.add(block.packets)
    metered_count = sum(
        join_records(records)["packets"].sum() for records in meter.finish(context.ledger)
    )
    assert metered_count + context.ledger.skipped == read_count > 100 * ROUND_COUNT
