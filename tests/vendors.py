"""Synthetic office traffic, and writers for each firewall, cloud, resolver and SIEM log.

A connection is a `traffic.flow` row with IP-layer byte counts. Each writer returns a log's text.
"""

import json
import random
from datetime import timedelta
from itertools import batched

from traffic import HOUR, T0, UNANSWERED, beats, flow, office

PUBLIC, RESOLVER = "203.0.113.200", "10.0.0.53"
BEACON, SWEEP, UPLOAD, TUNNEL = "10.0.0.3", "10.0.0.4", "10.0.0.5", "10.0.0.6"
IMPLANT = r"C:\Users\pat\AppData\Local\Temp\helper.exe"
_HEADER_BYTES, _ETHERNET_BYTES = 40, 14


def network(seed=0, hosts=12):
    """Return web browsing with a beacon, a blocked address sweep and an upload."""
    rng = random.Random(seed)
    rows = office(hosts, 3 * HOUR, seed)
    rows += [
        flow(timestamp, BEACON, "203.0.113.7", 4444)
        for timestamp in beats(60, 3 * HOUR, 0.05, 5, seed)
    ]
    single_syn = UNANSWERED | {"src_packets": 1, "src_bytes": 0, "duration": 0.0}
    rows += [flow(900 + n, SWEEP, f"192.0.2.{n}", 445, **single_syn) for n in range(1, 150)]
    bulk = {"src_packets": 500_000, "dst_packets": 200_000, "duration": 900.0}
    rows += [flow(500, UPLOAD, "203.0.113.8", 22, src_bytes=7e8, dst_bytes=9e6, **bulk)]
    rows.sort(key=lambda row: row["start"])
    for number, row in enumerate(rows):
        row["id"], row["src_port"] = number + 1, 32768 + (number * 7919 + seed) % 28000
        row["duration"], row["blocked"] = round(row["duration"], 3), not row["dst_packets"]
        row["start"] -= timedelta(microseconds=row["start"].microsecond % 1000)
        row["end"] = row["start"] + timedelta(seconds=row["duration"])
        row["sequence"] = rng.getrandbits(32)
        for end in ("src", "dst"):
            row[f"{end}_payload"] = int(row[f"{end}_bytes"])
            row[f"{end}_bytes"] = row[f"{end}_payload"] + _HEADER_BYTES * row[f"{end}_packets"]
            row[f"{end}_frames"] = row[f"{end}_bytes"] + _ETHERNET_BYTES * row[f"{end}_packets"]
    return rows


def lookups(rows, seed=0):
    """Return (time, client, name, answer) for each web connection's query, and a DNS tunnel."""
    rng = random.Random(seed)
    queries = [
        (row["start"] - timedelta(seconds=0.05), row["src_ip"], _get_hostname(row), row["dst_ip"])
        for row in rows
        if row["dst_port"] in (443, 4444)
    ]
    for n in range(300):
        label = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz234567", k=50))
        timestamp = T0 + timedelta(seconds=1000 + 7 * n + rng.random())
        queries.append((timestamp, TUNNEL, f"{label}.t.quiet-otter.net", "192.0.2.250"))
    return sorted(queries)


def _get_hostname(row):
    if row["dst_port"] == 4444:
        return "sync.drab-heron.net"
    number = sum(map(int, row["dst_ip"].split(".")))
    return f"www{number}.{('google', 'microsoft', 'apple', 'amazon')[number % 4]}.com"


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def objects(values):
    return text(json.dumps(value, separators=(",", ":")) for value in values)


def format_iso_time(timestamp):
    return f"{timestamp:%Y-%m-%dT%H:%M:%S.%f}Z"


def format_bsd_time(timestamp):
    return f"{timestamp:%b} {timestamp.day:2} {timestamp:%H:%M:%S}"


def _join_by_time(timed_lines):
    return text(line for _, line in sorted(timed_lines, key=lambda pair: pair[0]))


def _iter_directions(rows):
    for row in rows:
        yield row, "src", "dst"
        if not row["blocked"]:
            yield row, "dst", "src"


def _split_counter(row, name, interval, interval_count):
    return row[name] * (interval + 1) // interval_count - row[name] * interval // interval_count


def _build_zeek_record(row):
    return {
        "ts": round(row["start"].timestamp(), 6),
        "uid": f"C{row['id']:017}",
        **{"id.orig_h": row["src_ip"], "id.orig_p": row["src_port"]},
        **{"id.resp_h": row["dst_ip"], "id.resp_p": row["dst_port"]},
        **{"proto": "tcp", "service": "-", "duration": row["duration"]},
        **{"orig_bytes": row["src_payload"], "resp_bytes": row["dst_payload"]},
        **{"conn_state": "S0" if row["blocked"] else "SF", "missed_bytes": 0},
        "history": "S" if row["blocked"] else "ShADadFf",
        **{"orig_pkts": row["src_packets"], "orig_ip_bytes": row["src_bytes"]},
        **{"resp_pkts": row["dst_packets"], "resp_ip_bytes": row["dst_bytes"]},
    }


def zeek_json(rows):
    return objects(map(_build_zeek_record, rows))


def zeek_tsv(rows):
    header = "\t".join(["#separator \\x09\n#fields", *_build_zeek_record(rows[0])])
    return text([header, *("\t".join(map(str, _build_zeek_record(row).values())) for row in rows)])


def zeek_in_syslog(rows):
    return text(
        f"<30>{format_bsd_time(r['end'])} tap zeek[7]: {json.dumps(_build_zeek_record(r))}"
        for r in rows
    )


def zeek_in_elastic(rows):
    return objects(
        {"_id": "x", "_source": _build_zeek_record(row), "sort": [row["id"]]} for row in rows
    )


def zeek_in_splunk(rows):
    return objects(
        {"preview": False, "result": {"_raw": json.dumps(_build_zeek_record(r))}} for r in rows
    )


def zeek_in_array(rows):
    return json.dumps(list(map(_build_zeek_record, rows)))


def _build_ecs_event(row):
    return {
        "@timestamp": format_iso_time(row["end"]),
        "event": {
            "start": format_iso_time(row["start"]),
            "duration": round(row["duration"] * 1e9),
            "type": ["connection", "denied" if row["blocked"] else "end"],
        },
        **{
            side: {key: row[f"{end}_{key}"] for key in ("ip", "port", "bytes", "packets")}
            for side, end in (("source", "src"), ("destination", "dst"))
        },
        "network": {"transport": "tcp"},
    }


def ecs_nested(rows):
    return objects(map(_build_ecs_event, rows))


def ecs_dotted(rows):
    return objects(
        {"@timestamp": event.pop("@timestamp")}
        | {f"{outer}.{key}": value for outer in event for key, value in event[outer].items()}
        for event in map(_build_ecs_event, rows)
    )


def suricata_netflow(rows):
    return objects(
        {
            **{
                "timestamp": format_iso_time(row["end"]),
                "flow_id": row["id"],
                "event_type": "netflow",
            },
            **{"src_ip": row[f"{sender}_ip"], "src_port": row[f"{sender}_port"], "proto": "TCP"},
            **{"dest_ip": row[f"{receiver}_ip"], "dest_port": row[f"{receiver}_port"]},
            "netflow": {
                **{"pkts": row[f"{sender}_packets"], "bytes": row[f"{sender}_frames"]},
                **{"start": format_iso_time(row["start"]), "end": format_iso_time(row["end"])},
            },
            "tcp": {"tcp_flags": "02" if row["blocked"] else "1b"},
        }
        for row, sender, receiver in _iter_directions(rows)
    )


def table(rows):
    header = "Start Time,Source IP,Source Port,Destination IP,Destination Port,Protocol"
    return text(
        [f"{header},Bytes Sent,Bytes Received,Duration (ms)"]
        + [
            "{start:%Y-%m-%d %H:%M:%S.%f},{src_ip},{src_port},{dst_ip},{dst_port},TCP,{src_bytes},"
            "{dst_bytes},{0}".format(round(1000 * row["duration"]), **row)
            for row in rows
        ]
    )


def aws(rows, flags=False, interface="eni-0a1b2c3d", delay_seconds=0):
    """Write one record per direction and minute."""
    header = (
        "version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes"
        " start end action log-status" + " tcp-flags" * flags
    )
    timed_lines = [(0, header)]
    for row, sender, receiver in _iter_directions(rows):
        interval_count = 1 + int(row["duration"] // 60)
        for interval in range(interval_count):
            start = int(row["start"].timestamp()) + 60 * interval + delay_seconds
            bits = (interval == 0) * (2 if sender == "src" else 18) + (
                interval == interval_count - 1 > -row["dst_bytes"]
            )
            line = (
                f"2 123456789012 {interface} {row[f'{sender}_ip']} {row[f'{receiver}_ip']}"
                f" {row[f'{sender}_port']}"
                f" {row[f'{receiver}_port']} 6"
                f" {_split_counter(row, f'{sender}_packets', interval, interval_count)}"
                f" {_split_counter(row, f'{sender}_bytes', interval, interval_count)} {start}"
                f" {start + 59}"
                f" {'REJECT' if row['blocked'] else 'ACCEPT'} OK"
            )
            timed_lines.append((start, line + f" {bits}" * flags))
    return _join_by_time(timed_lines)


def aws_at_both_ends(rows):
    return aws(rows, flags=True) + aws(
        rows, flags=True, interface="eni-0f0f0f0f", delay_seconds=-23
    )


def aws_in_cloudwatch(rows):
    return objects({"timestamp": 0, "message": line} for line in aws(rows).splitlines()[1:])


def _iter_azure_tuples(rows, nsg, direction):
    for row in rows:
        interval_count = 0 if row["blocked"] else 1 + int(row["duration"] // 301)
        steps = [(0, "D" if row["blocked"] else "B", ",,," if nsg else "0,0,0,0")]
        for interval in range(interval_count):
            names = ("src_packets", "src_frames", "dst_packets", "dst_frames")
            counts = ",".join(
                str(_split_counter(row, name, interval, interval_count)) for name in names
            )
            steps.append(
                (
                    row["duration"] * (interval + 1) / interval_count,
                    "CE"[interval == interval_count - 1],
                    counts,
                )
            )
        for offset, state, counts in steps:
            timestamp = row["start"].timestamp() + offset
            endpoints = "{src_ip},{dst_ip},{src_port},{dst_port}".format(**row)
            if nsg:
                decision = "D,B" if state == "D" else f"A,{state}"
                yield f"{int(timestamp)},{endpoints},T,{direction},{decision},{counts}"
            else:
                yield f"{round(1000 * timestamp)},{endpoints},6,{direction},{state},NX,{counts}"


def azure_nsg(rows):
    records = [
        {"resourceId": "/NSG/A", "properties": {"flows": [{"flows": [{"flowTuples": batch}]}]}}
        for batch in batched(_iter_azure_tuples(rows, True, "O"), 40, strict=False)
    ]
    return json.dumps({"records": records})


def azure_vnet_at_both_ends(rows):
    return objects(
        {
            "macAddress": direction,
            "flowRecords": {"flows": [{"flowGroups": [{"flowTuples": batch}]}]},
        }
        for direction in "OI"
        for batch in batched(_iter_azure_tuples(rows, False, direction), 40, strict=False)
    )


def gcp(rows, reporters=("SRC",)):
    return objects(
        {
            "jsonPayload": {
                "connection": {
                    **{
                        "src_ip": row[f"{sender}_ip"],
                        "src_port": row[f"{sender}_port"],
                        "protocol": 6,
                    },
                    **{"dest_ip": row[f"{receiver}_ip"], "dest_port": row[f"{receiver}_port"]},
                },
                **{
                    "start_time": format_iso_time(row["start"]),
                    "end_time": format_iso_time(row["end"]),
                },
                "bytes_sent": str(row[f"{sender}_payload"]),
                "packets_sent": str(row[f"{sender}_packets"]),
                "reporter": reporter,
            },
            "timestamp": format_iso_time(row["end"]),
        }
        for row, sender, receiver in _iter_directions(rows)
        for reporter in reporters
    )


def gcp_at_both_ends(rows):
    return gcp(rows, ("SRC", "DEST"))


def pfsense(rows):
    """Passed packets are logged again on egress, after NAT."""
    return text(
        f"<134>{format_bsd_time(row['start'])} filterlog[31]: 5,,,1000,{interface},match,"
        f"{'block' if row['blocked'] else 'pass'},{direction},4,0x0,,64,{row['id'] % 65536},"
        "0,DF,6,tcp,"
        f"40,{source},{row['dst_ip']},{row['src_port']},{row['dst_port']},0,S,{row['sequence']},,"
        "64240,,mss"
        for row in rows
        for interface, direction, source in [("igb1", "in", row["src_ip"]), ("igb0", "out", PUBLIC)]
        if direction == "in" or not row["blocked"]
    )


def fortigate(rows):
    """Write cumulative counters every two minutes."""
    timed_lines = []
    for row in rows:
        for age in [*range(120, int(row["duration"]), 120), row["duration"]]:
            last, timestamp = age == row["duration"], row["start"] + timedelta(seconds=age)
            share = 1 if last else age / row["duration"]
            sent, sent_packets, received, received_packets = (
                0 if row["blocked"] else int(share * row[f"{end}_{count}"])
                for end in ("src", "dst")
                for count in ("bytes", "packets")
            )
            action = "deny" if row["blocked"] else "close" if last else "accept"
            line = (
                f'date={timestamp:%Y-%m-%d} time={timestamp:%H:%M:%S} devname="edge"'
                ' devid="FG100" eventtime='
                f'{round(timestamp.timestamp() * 1e3)}000000 tz="+0000"'
                f' logid="00000000{13 if last else 20}"'
                f' type="traffic" subtype="forward" level="notice" vd="root" srcip={row["src_ip"]}'
                f' srcport={row["src_port"]} srcintf="lan" dstip={row["dst_ip"]}'
                f' dstport={row["dst_port"]} dstintf="wan1" sessionid={row["id"]} proto=6'
                f' action="{action}" policyid=1 service="ALL" trandisp="snat" transip={PUBLIC}'
                f" transport={row['src_port']} duration={int(age)} sentbyte={sent}"
                f" rcvdbyte={received} sentpkt={sent_packets} rcvdpkt={received_packets}"
            )
            timed_lines.append((timestamp, line))
    return _join_by_time(timed_lines)


def palo_alto(rows):
    """Write times in UTC-7, an offset that only the high-resolution timestamp includes."""
    timed_lines = []
    for row in rows:
        for kind in ["drop"] if row["blocked"] else ["start", "end"]:
            timestamp, start = (
                row[key] - timedelta(hours=7) for key in (kind.replace("drop", "end"), "start")
            )
            counts = [
                row[name] for name in ("src_frames", "dst_frames", "src_packets", "dst_packets")
            ]
            sent, received, *packets = [160, 60, 3, 1] if kind == "start" else counts
            line = (
                f"<14>{format_bsd_time(timestamp)} pa"
                f" 1,{timestamp:%Y/%m/%d %H:%M:%S},0079,TRAFFIC,{kind},2561,"
                f"{timestamp:%Y/%m/%d %H:%M:%S},{row['src_ip']},{row['dst_ip']},"
                f"{PUBLIC},{row['dst_ip']},"
                f"out,,,incomplete,vsys1,trust,untrust,e1/2,e1/1,fwd,,"
                f"{row['id'] * (kind != 'drop')},"
                f"1,{row['src_port']},{row['dst_port']},2000,{row['dst_port']},0x400000,tcp,"
                f"{'drop' if row['blocked'] else 'allow'},{sent + received},{sent},{received},"
                f"{sum(packets)},{start:%Y/%m/%d %H:%M:%S},"
                f"{int(row['duration']) * (kind == 'end')},"
                f'any,,7,0x0,10.0.0.0-10.255.255.255,"Korea, Republic Of",,'
                f"{packets[0]},{packets[1]},"
                f"{'tcp-fin' if kind == 'end' else 'n/a'}{',' * 56}"
                f"{format_iso_time(timestamp)[:-4]}-07:00,,"
            )
            timed_lines.append((timestamp, line))
    return _join_by_time(timed_lines)


def asa(rows):
    timed_lines = []
    for row in rows:
        inside, outside = "{src_ip}/{src_port} {dst_ip}/{dst_port}".format(**row).split()
        built = (
            f"6-302013: Built outbound TCP connection {row['id']} for outside:{outside} ({outside})"
            f" to inside:{inside} ({PUBLIC}/2000)"
        )
        teardown = (
            f"6-302014: Teardown TCP connection {row['id']} for outside:{outside}"
            f" to inside:{inside} duration {timedelta(seconds=int(row['duration']))}"
            f" bytes {row['src_payload'] + row['dst_payload']} TCP FINs from inside"
        )
        denied = (
            f'4-106023: Deny tcp src inside:{inside} dst outside:{outside} by access-group "in"'
        )
        messages = [("start", denied)] if row["blocked"] else [("start", built), ("end", teardown)]
        timed_lines += [
            (row[timestamp], f"<166>{row[timestamp]:%b %d %Y %H:%M:%S}: %ASA-{message}")
            for timestamp, message in messages
        ]
    return _join_by_time(timed_lines)


def windows_firewall(rows):
    header = "#Version: 1.5\n#Software: Microsoft Windows Firewall\n#Time Format: Local\n\n"
    return header + text(
        "{start:%Y-%m-%d %H:%M:%S} {0} TCP {src_ip} {dst_ip} {src_port} {dst_port} 0 - 0 0 0 - - -"
        " SEND".format("DROP" if row["blocked"] else "ALLOW", **row)
        for row in rows
    )


def _iter_sysmon_events(rows, queries):
    """Sysmon logs only established TCP connections."""
    events = [
        (
            row["start"],
            row["src_ip"],
            3,
            {
                "Image": IMPLANT if row["dst_port"] == 4444 else r"C:\Apps\browser.exe",
                **{"Protocol": "tcp", "Initiated": "true"},
                **{"SourceIp": row["src_ip"], "SourcePort": str(row["src_port"])},
                **{"DestinationIp": row["dst_ip"], "DestinationPort": str(row["dst_port"])},
            },
        )
        for row in rows
        if not row["blocked"]
    ]
    for timestamp, client, name, answer in queries:
        fields = {"QueryName": name, "QueryStatus": "0", "QueryResults": f"::ffff:{answer};"}
        events.append(
            (timestamp, client, 22, fields | {"Image": IMPLANT if "otter" in name else "b.exe"})
        )
    for timestamp, client, number, fields in sorted(events, key=lambda event: event[0]):
        time = {"UtcTime": f"{timestamp:%Y-%m-%d %H:%M:%S.%f}"[:-3]}
        yield f"pc-{client.rpartition('.')[2]}", number, time | fields


def sysmon_json(rows, queries=()):
    return objects(
        {"winlog": {"computer_name": computer, "event_id": number, "event_data": fields}}
        for computer, number, fields in _iter_sysmon_events(rows, queries)
    )


def sysmon_xml(rows, queries=()):
    return text(
        f"<Event><System><EventID>{number}</EventID><Computer>{computer}</Computer></System>"
        f"<EventData>{''.join(f'<Data Name={k!r}>{v}</Data>' for k, v in fields.items())}"
        "</EventData></Event>"
        for computer, number, fields in _iter_sysmon_events(rows, queries)
    )


def dnsmasq(queries):
    return text(
        f"{format_bsd_time(timestamp)} dnsmasq[9]: {messages}"
        for timestamp, client, name, answer in queries
        for messages in (
            f"query[A] {name} from {client}",
            f"forwarded {name} to 192.0.2.53",
            f"reply {name} is {answer}",
        )
    )


def bind(queries):
    return text(
        f"{timestamp:%d-%b-%Y %H:%M:%S.%f}"[:-3]
        + f" queries: info: client @0x7f0a {client}#{1024 + n % 60000}"
        f" ({name}): query: {name} IN A +E(0) ({RESOLVER})"
        for n, (timestamp, client, name, _) in enumerate(queries)
    )


def unbound(queries):
    return text(
        f"[{int(timestamp.timestamp())}] unbound[9:0] reply: {client} {name}. A IN NOERROR"
        " 0.010000 0 60"
        for timestamp, client, name, _ in queries
    )


def route53(queries):
    return objects(
        {
            **{"query_timestamp": f"{timestamp:%Y-%m-%dT%H:%M:%SZ}", "query_name": f"{name}."},
            **{"query_type": "A", "rcode": "NOERROR", "transport": "UDP"},
            "answers": [{"Rdata": answer, "Type": "A", "Class": "IN"}],
            **{"srcaddr": client, "srcport": str(1024 + n % 60000)},
        }
        for n, (timestamp, client, name, answer) in enumerate(queries)
    )


def squid(rows):
    return text(
        f"{row['end'].timestamp():.3f} {round(1000 * row['duration']):6} {row['src_ip']}"
        f" TCP_TUNNEL/200 {row['dst_payload']} CONNECT {_get_hostname(row)}:{row['dst_port']} -"
        f" HIER_DIRECT/{row['dst_ip']} -"
        for row in rows
        if row["dst_port"] in (443, 4444)
    )


WITH_SIZES = [
    *(zeek_in_syslog, zeek_in_elastic, zeek_in_splunk, zeek_in_array, ecs_nested, ecs_dotted),
    *(suricata_netflow, table, aws, aws_at_both_ends, aws_in_cloudwatch, azure_nsg),
    *(azure_vnet_at_both_ends, gcp, gcp_at_both_ends, fortigate, palo_alto),
]
WITHOUT_SIZES = [pfsense, asa, windows_firewall, sysmon_json, sysmon_xml]
RESOLVERS = [dnsmasq, bind, unbound, route53]
