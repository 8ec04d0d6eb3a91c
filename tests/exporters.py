"""One synthetic network, and how each kind of exporter would write it.

A connection is a row of `traffic.flow` with IP bytes. Each writer gives {file name: content}.
"""

import json
import random
from datetime import timedelta

from datagrams import build_message, build_record, build_set, build_template
from packets import T0 as CAPTURED
from packets import add_ethernet, build_pcap, build_udp
from traffic import HOUR, UNANSWERED, beats, flow, office

PUBLIC = "203.0.113.200"
_TUPLE = [(8, 4), (12, 4), (7, 2), (11, 2), (4, 1)]
_TIMES = [(152, 8), (153, 8)]
_WHOLE, _SYN, _HEADERS = 0x1B, 0x02, 40


def network(seed):
    """An office with a beacon, a sweep and an upload."""
    rng = random.Random(seed)
    rows = office(22, 3 * HOUR, seed)
    rows += [flow(at, "10.0.0.3", "203.0.113.7", 4444) for at in beats(60, 3 * HOUR, 0.05, 5, seed)]
    rows += [flow(900 + n, "10.0.0.4", f"192.0.2.{n}", 445, **UNANSWERED) for n in range(1, 150)]
    bulk = {"src_packets": 500_000, "dst_packets": 200_000, "duration": 900.0}
    rows += [flow(500, "10.0.0.5", "203.0.113.8", 22, src_bytes=7e8, dst_bytes=9e6, **bulk)]
    for row, port in zip(rows, rng.sample(range(32768, 61000), len(rows)), strict=True):
        row["src_port"], row["duration"] = port, round(row["duration"], 3)
        row["start"] -= timedelta(microseconds=row["start"].microsecond % 1000)
        for end in ("src", "dst"):
            row[f"{end}_bytes"] = int(row[f"{end}_bytes"]) + _HEADERS * row[f"{end}_packets"]
    return sorted(rows, key=lambda row: row["start"])


def _times(row, skew=0):
    start = round(1000 * row["start"].timestamp()) + skew
    return start, start + round(1000 * row["duration"])


def _ends(row, src="src", dst="dst"):
    return row[f"{src}_ip"], row[f"{dst}_ip"], row[f"{src}_port"], row[f"{dst}_port"], 6


def _halves(rows):
    """Each direction: its connection, five-tuple, flags, bytes and packets."""
    for row in rows:
        flags = _WHOLE if row["dst_packets"] else _SYN
        for src, dst in (("src", "dst"), ("dst", "src"))[: 1 + bool(row["dst_packets"])]:
            yield row, _ends(row, src, dst), flags, row[f"{src}_bytes"], row[f"{src}_packets"]


def datagrams(fields, values, router="10.255.0.1", exported=CAPTURED + 400 * 86400):
    sets = [build_template(10, fields)]
    for at in range(0, len(values), 15):
        sets.append(build_set(256, *(build_record(fields, *row) for row in values[at : at + 15])))
    numbers = [0, *range(0, len(values), 15)]
    sent = (
        build_message(10, s, sequence=n, exported=exported)
        for s, n in zip(sets, numbers, strict=True)
    )
    return [build_udp(router, 2055, "10.255.0.2", 2055, data) for data in sent]


def capture(*exports):
    return {
        "exports.pcap": build_pcap(add_ethernet((0, packet) for sent in exports for packet in sent))
    }


def _one_way(rows, more=(), add=lambda *_: (), size=1, skew=0, **options):
    link = 14 if size == 352 else 0
    values = [
        (*ends, flags, count + link * packets, packets, *_times(row, skew), *add(count, packets))
        for row, ends, flags, count, packets in _halves(rows)
    ]
    return datagrams([*_TUPLE, (6, 1), (size, 8), (2, 4), *_TIMES, *more], values, **options)


def plain(rows):
    return capture(_one_way(rows))


def ingress_and_egress(rows):
    return capture(*(_one_way(rows, [(61, 1)], lambda *_, way=way: (way,)) for way in (0, 1)))


def two_routers(rows):
    return capture(_one_way(rows), _one_way(rows, skew=1700, router="10.255.0.9"))


def frames(rows):
    return capture(_one_way(rows, size=352))


def post_counters(rows):
    return capture(_one_way(rows, [(23, 8), (24, 4)], lambda *counts: counts))


def reply_in_out_counters(rows):
    names = ("src_bytes", "src_packets", "dst_bytes", "dst_packets")
    values = [(*_ends(row), *map(row.get, names), *_times(row)) for row in rows]
    return capture(datagrams([*_TUPLE, (1, 8), (2, 4), (23, 8), (24, 4), *_TIMES], values))


def _nat(rows, replies_name_the_host):
    values = []
    for row, (src, dst, sport, dport, _), *counts in _halves(rows):
        before = src, dst, sport, dport
        if src == row["src_ip"]:
            after = PUBLIC, dst, sport - 30000, dport
        elif replies_name_the_host:
            after = "0.0.0.0", PUBLIC, 0, dport - 30000
        else:
            before, after = (src, PUBLIC, sport, dport - 30000), before
        values.append((*before, 6, *counts, *_times(row), *after))
    post = [(225, 4), (226, 4), (227, 2), (228, 2)]
    return capture(datagrams([*_TUPLE, (6, 1), (1, 8), (2, 4), *_TIMES, *post], values))


def nat_mikrotik(rows):
    return _nat(rows, False)


def nat_fortigate(rows):
    return _nat(rows, True)


def running_totals(rows):
    values = [
        (*ends, flags, size // share, -(-packets // share), *_times(row))
        for row, ends, flags, size, packets in _halves(rows)
        for share in (3, 1)
    ]
    return capture(datagrams([*_TUPLE, (6, 1), (85, 8), (86, 4), *_TIMES], values))


def asa(rows):
    """Payload, in two updates and then all of it in the teardown."""
    values = []
    for number, row in enumerate(rows):
        packets = row["src_packets"], row["dst_packets"]
        payload = row["src_bytes"] - _HEADERS * packets[0], row["dst_bytes"] - _HEADERS * packets[1]
        start, end = _times(row)
        for event, share, at in ((5, 2, (start + end) // 2), (5, 2, end), (2, 1, end)):
            counts = (count // share for count in (*payload, *packets))
            values.append((*_ends(row), number, event, *counts, start, at))
    counters = [(231, 8), (232, 8), (298, 4), (299, 4)]
    return capture(datagrams([*_TUPLE, (148, 4), (233, 1), *counters, (152, 8), (323, 8)], values))


def lines(objects):
    return "".join(json.dumps(item) + "\n" for item in objects).encode()


def conn(row, share=1, skew=0.0, sensor="C"):
    answered = row["dst_packets"] > 0
    return {
        "ts": row["start"].timestamp() + skew,
        "uid": f"{sensor}{row['src_port']}-{row['start']:%M%S%f}",
        **dict(zip(("id.orig_h", "id.resp_h", "id.orig_p", "id.resp_p"), _ends(row), strict=False)),
        "proto": "tcp",
        "duration": row["duration"] / share,
        "conn_state": ("SF" if share == 1 else "S1") if answered else "S0",
        "orig_pkts": row["src_packets"] // share,
        "resp_pkts": row["dst_packets"] // share,
        "orig_ip_bytes": row["src_bytes"] // share,
        "resp_ip_bytes": row["dst_bytes"] // share,
    }


def zeek_with_snapshots(rows):
    snapshots = (conn(row, share) for row in rows if row["duration"] > 10 for share in (4, 2))
    return {"conn.log": lines(map(conn, rows)), "conn_long.log": lines(snapshots)}


def overlapping_files(rows):
    return {"conn.log.1": lines(map(conn, rows[:2000])), "conn.log": lines(map(conn, rows[1000:]))}


def two_sensors(rows):
    other = (conn(row, skew=-0.9, sensor="D") for row in rows)
    return {"east-conn.log": lines(map(conn, rows)), "west-conn.log": lines(other)}


def mirrored(rows):
    outer = {"id.orig_h": "10.9.0.1", "id.resp_h": "10.9.0.2", "id.resp_p": 4789, "proto": "udp"}
    outer |= {"service": "vxlan", "conn_state": "S0", "resp_pkts": 0, "resp_ip_bytes": 0}
    return {"conn.log": lines([*map(conn, rows), *(conn(row, sensor="T") | outer for row in rows)])}


def eve(row, vlan=0):
    start = row["start"] + timedelta(microseconds=10 * vlan)
    sizes = {"start": start.isoformat()}
    sizes["end"] = (start + timedelta(seconds=row["duration"])).isoformat()
    for end, way in (("src", "toserver"), ("dst", "toclient")):
        sizes[f"pkts_{way}"] = row[f"{end}_packets"]
        sizes[f"bytes_{way}"] = row[f"{end}_bytes"] + 14 * row[f"{end}_packets"]
    flags = ("1b", "1b") if row["dst_packets"] else ("02", "00")
    return {
        **{"timestamp": sizes["end"], "event_type": "flow", "proto": "TCP", "vlan": [vlan]},
        **dict(zip(("src_ip", "dest_ip", "src_port", "dest_port"), _ends(row), strict=False)),
        "flow": sizes,
        "tcp": dict(zip(("tcp_flags_ts", "tcp_flags_tc"), flags, strict=True)),
    }


def two_vlans(rows):
    return {"eve.json": lines(eve(row, vlan) for row in rows for vlan in (10, 11))}


def nfdump_post_counters(rows):
    text = ["ts,td,sa,da,sp,dp,pr,flg,ibyt,ipkt,obyt,opkt"]
    for row, ends, flags, *counts in _halves(rows):
        cells = (f"{row['start']:%F %T.%f}", row["duration"], *ends, hex(flags), *counts, *counts)
        text.append(",".join(map(str, cells)))
    return {"flows.csv": "\n".join([*text, ""]).encode()}


def saved(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


WRITERS = [
    *(plain, ingress_and_egress, two_routers, frames, post_counters, reply_in_out_counters),
    *(nat_mikrotik, nat_fortigate, running_totals, asa, zeek_with_snapshots, overlapping_files),
    *(two_sensors, mirrored, two_vlans, nfdump_post_counters),
]
