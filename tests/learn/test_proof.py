"""No attack on raw records, in any format, undoes a verdict that is proven against it.

The attackers here change records as plain dictionaries, and share no code with the product.
"""

import json
import random
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
import vendors
from outbreak import infected_office, office_model
from packets import add_ethernet, build_pcap, build_tcp, build_tcp_session
from traffic import HOUR, T0, UNANSWERED, beats, flow

import stoutflow
from stoutflow.features.flow import registry
from stoutflow.features.flow.basic import add_derived_sizes
from stoutflow.features.flow.context import compute_flow_features
from stoutflow.features.flow.prevalence import NetworkPrevalence
from stoutflow.flows.networks import LocalNetworks
from stoutflow.flows.schema import ACK, SYN
from stoutflow.report.table import write_table

IDENTITY = ["start", "src_ip", "src_port", "dst_ip", "dst_port"]
KEY = ["src_ip", "src_port", "dst_ip"]
LOCAL = ["10.0.0.0/8"]
STORED = Path(__file__).parent / "stored/model-1.json"


def recorded(retries):
    """Synthetic: implants on three ports or one, with neighbours, over four clock hours."""
    rows = infected_office(seed=1).filter(pl.col("src_ip").str.contains(r"\.([7-9]|1[0-3])$"))
    rows, label = rows.to_dicts(), {"label": "malicious"}
    for n, period in enumerate((200, 700, 1100)):
        for k, at in enumerate(beats(period, 4 * HOUR, 0.05, seed=n)):
            rows.append(flow(at, "10.0.0.13", f"100.2.{n // 2}.{n + 1}", 8000 + k % 3, **label))
    dead = (flow(at, "10.0.0.13", "100.1.1.1", **label, **UNANSWERED) for at in beats(240))
    rows = [row | {"src_port": 20000 + 7 * n} for n, row in enumerate((*rows, *dead))]
    if retries:  # and a source port that looks like a server's, once the handshake is spoilt
        rows[-9] |= {"src_port": 3389, "dst_port": 6667}
        rows += [row | {"start": row["start"] + timedelta(seconds=9)} for row in rows[-40::2]]
    return rows


def argus(row, answered, state=("S_", "FSPA_FSPA")):
    state = ("SA_", state[1]) if row.get("acks") and state[0] == "S_" else state
    yield {
        **{"StartTime": f"{row['start']:%Y/%m/%d %H:%M:%S.%f}", "Dur": row["duration"]},
        **{"Proto": "tcp", "SrcAddr": row["src_ip"], "Sport": row["src_port"], "Dir": "->"},
        **{"DstAddr": row["dst_ip"], "Dport": row["dst_port"], "State": state[answered]},
        **{"TotPkts": row["src_packets"] + row["dst_packets"], "SrcBytes": row["src_bytes"]},
        "TotBytes": row["src_bytes"] + row["dst_bytes"],
    }


def argus_coarse(row, answered):
    return argus(row, answered, ("REQ", "RST"))


def zeek(row, answered):
    yield {
        **{"ts": row["start"].timestamp(), "uid": "C", "proto": "tcp", "duration": row["duration"]},
        **{"id.orig_h": row["src_ip"], "id.orig_p": row["src_port"]},
        **{"id.resp_h": row["dst_ip"], "id.resp_p": row["dst_port"]},
        **{
            "conn_state": ("S0", "SF")[answered],
            "history": ("SA" if row.get("acks") else "S", "ShADadFf")[answered],
        },
        **{"orig_pkts": row["src_packets"], "orig_ip_bytes": row["src_bytes"]},
        **{"resp_pkts": row["dst_packets"], "resp_ip_bytes": row["dst_bytes"]},
    }


def suricata(row, answered):
    end = row["start"] + timedelta(seconds=row["duration"])
    yield {
        **{"timestamp": end.isoformat(), "flow_id": 1, "event_type": "flow", "proto": "TCP"},
        **{"src_ip": row["src_ip"], "src_port": row["src_port"]},
        **{"dest_ip": row["dst_ip"], "dest_port": row["dst_port"]},
        "flow": {
            **{"pkts_toserver": row["src_packets"], "pkts_toclient": row["dst_packets"]},
            **{"bytes_toserver": row["src_bytes"], "bytes_toclient": row["dst_bytes"]},
            **{"start": row["start"].isoformat(), "end": end.isoformat(), "state": "closed"},
        },
        "tcp": {
            "tcp_flags_ts": ("12" if row.get("acks") else "02", "1b")[answered],
            "tcp_flags_tc": ("00", "1b")[answered],
        },
    }


def nfdump(row, answered):
    """One record a direction, with no flags."""
    for this, other in [("src", "dst"), ("dst", "src")][: 1 + answered]:
        yield {
            "firstSeen": f"{row['start']:%Y-%m-%d %H:%M:%S.%f}"[:-3],
            **{"duration": row["duration"], "proto": 6},
            **{"srcAddr": row[f"{this}_ip"], "srcPort": row[f"{this}_port"]},
            **{"dstAddr": row[f"{other}_ip"], "dstPort": row[f"{other}_port"]},
            **{"packets": row[f"{this}_packets"], "bytes": row[f"{this}_bytes"], "flows": 1},
        }


def nfstream(row, answered):
    first = int(row["start"].timestamp() * 1000)
    yield {
        **{name: row[name] for name in IDENTITY[1:]},
        **{"id": 1, "protocol": 6, "bidirectional_first_seen_ms": first},
        "bidirectional_last_seen_ms": first + int(1000 * row["duration"]),
        "bidirectional_duration_ms": int(1000 * row["duration"]),
        **{"src2dst_packets": row["src_packets"], "src2dst_bytes": row["src_bytes"]},
        **{"dst2src_packets": row["dst_packets"], "dst2src_bytes": row["dst_bytes"]},
    }


def own(row, answered):
    row = row | {"outcome": "unknown"} if row.get("acks") and not answered else row
    yield row | {"packets": row["src_packets"] + row["dst_packets"]}


def capture(row, answered):
    """Packets, a minute's worth at most. Bare ACKs follow a SYN that nothing answers."""
    at, seconds = (row["start"] - T0).total_seconds(), min(row["duration"], 60)
    client, sport, server, dport = (row[name] for name in IDENTITY[1:])
    if answered:
        messages = [bytes(row[f"{end}_bytes"] % 1400) for end in ("src", "dst")]
        ends = {"client": client, "sport": sport, "server": server, "dport": dport}
        return build_tcp_session(at, messages, **ends, gap=seconds / 10, isn=sport)
    flags = [SYN, SYN, *[ACK] * row.get("acks", 0)]
    packets = (build_tcp(client, sport, server, dport, flag) for flag in flags)
    return add_ethernet((at + n * seconds / 3, packet) for n, packet in enumerate(packets))


def nfdump_with_flags(row, answered):
    flags = "...AP.SF" if answered else "...A..S." if row.get("acks") else "......S."
    return (record | {"flags": flags} for record in nfdump(row, answered))


def for_vendors(row, number):
    """With the further fields that the writers of firewall and cloud logs read.

    Some of them write a record for every minute, so no connection lasts over seven.
    """
    row = row | {"id": number, "blocked": not row["dst_bytes"], "duration": row["duration"] % 420}
    for end in ("src", "dst"):
        row |= dict.fromkeys((f"{end}_payload", f"{end}_frames"), row[f"{end}_bytes"])
    return row | {"end": row["start"] + timedelta(seconds=row["duration"])}


def written(rows, exporter, folder):
    path = folder / "log.csv"
    if exporter in VENDORS:
        path.write_text(exporter([for_vendors(row, n) for n, row in enumerate(rows, start=1)]))
        return path
    records = [record for row in rows for record in exporter(row, row["dst_bytes"] > 0)]
    if exporter is capture:
        path.write_bytes(build_pcap(sorted(records)))
    elif exporter in (zeek, suricata):
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        write_table([pl.DataFrame(records, infer_schema_length=None)], path)
        if exporter is not own:
            path.write_text(path.read_text().replace("'->", "->"))
    return path


def padding(mine, rng):
    most = rng.choice([2, 1000, 10**9])
    for row in mine:
        ends = ("src", "dst") if row["dst_bytes"] else ("src",)
        grown = ["duration", *(f"{end}_{unit}" for end in ends for unit in ("bytes", "packets"))]
        more = {name: rng.randrange(2) * rng.randrange(most) for name in grown}
        more["duration"] %= 10**6
        yield row | {name: row[name] + more[name] for name in more} | {"acks": rng.random() < 0.8}


def decoys(mine, rng):
    """To popular servers and to the implant's neighbours, at any time, even beyond the log."""
    yield from mine
    for n, row in enumerate(mine):
        near = row["dst_ip"].rsplit(".", 1)[0] + f".{rng.randrange(200, 250)}"
        start = row["start"] + timedelta(seconds=rng.choice([0, rng.uniform(-HOUR, HOUR)]))
        server = rng.choice([near, f"198.18.{rng.randrange(1, 9)}.1"])
        yield row | {"start": start, "dst_ip": server, "src_port": 60000 + n}


def port(mine, rng):
    """One of the ports is above every source port, and so looks like the client's."""
    ports = [*rng.sample([22, 53, 80, 443, 4444], rng.choice([1, 3])), 61000]
    return (row | {"dst_port": ports[row["src_port"] % len(ports)]} for row in mine)


def delay(mine, rng):
    late = {row["src_port"]: rng.choice([0, 120, rng.uniform(0, 120)]) for row in mine}
    for row in mine:
        yield row | {"start": row["start"] + timedelta(seconds=late[row["src_port"]])}


def outbreak(mine, rng):
    yield from mine
    for n in range(10):
        late = timedelta(seconds=rng.uniform(0, 300))
        for row in mine[n::3]:
            yield row | {"src_ip": f"10.0.1.{n + 1}", "start": row["start"] + late}


SENSORS = [argus, argus_coarse, zeek, suricata, nfdump, nfdump_with_flags, nfstream, own, capture]
# Deltas or running totals, one direction a record or both, payload or frames, whole seconds.
VENDORS = [vendors.aws, vendors.azure_nsg, vendors.gcp, vendors.fortigate, vendors.palo_alto]
VENDORS += [vendors.suricata_netflow]
# Only ports say which end is the client, so a new port could turn a flow round.
UNDIRECTED = [nfdump, nfdump_with_flags, nfstream, vendors.aws, vendors.gcp]
UNDIRECTED += [vendors.suricata_netflow]
ATTACKERS = [padding, decoys, port, delay, outbreak]


def attacked(rows, attacker, seed):
    mine = [row for row in rows if row.get("label")]
    return [row for row in rows if not row.get("label")] + list(attacker(mine, random.Random(seed)))


def broken_proofs(model, exporter, attackers, folder):
    """For each attacker: how many of its flows were proven against it, and how many got away."""
    rows = recorded(retries=exporter is not own)
    mine = {tuple(row[name] for name in KEY) for row in rows if row.get("label")}

    def scores(rows):
        found = stoutflow.score(model, written(rows, exporter, folder), local=LOCAL)
        return found.unique(KEY, keep="first", maintain_order=True)

    before = scores(rows)
    for attacker in attackers:
        claimed = before.filter(pl.col("proven_against").str.contains(attacker.__name__))
        if not (proven := set(claimed.select(KEY).rows()) & mine):
            yield 0, 0
            continue
        after = scores(attacked(rows, attacker, exporter.__name__)).filter("malicious")
        yield len(proven), len(proven - set(after.select(KEY).rows()))


@pytest.mark.parametrize("exporter", SENSORS + VENDORS)
def test_no_attack_undoes_a_proof(tmp_path, exporter):
    proven, broken = zip(*broken_proofs(office_model(), exporter, ATTACKERS, tmp_path), strict=True)
    assert broken == (0, 0, 0, 0, 0)
    assert [count > 50 for count in proven] == [True, True, exporter not in UNDIRECTED, True, True]


def test_the_attacker_finds_the_fault_of_treating_failures_as_fixed(tmp_path, monkeypatch):
    """Release 0.1.0 did so. This floor flags what fails, and the sharp part nothing."""
    data = json.loads(STORED.read_text())
    data["detector"]["sharp"]["threshold"] = 1e9
    data["detector"]["floor"] |= {"features": ["failed"], "threshold": 0.0}
    data["detector"]["floor"]["trees"] |= {
        **{"width": 1, "base": 0.0, "roots": [0], "feature": [0, -1, -1]},
        **{"threshold": [0.5, 0, 0], "left": [1, -1, -1], "right": [2, -1, -1]},
        "value": [0.0, -1.0, 1.0],
    }
    (model := tmp_path / "model").write_text(json.dumps(data))
    assert list(broken_proofs(model, argus, [padding], tmp_path)) == [(0, 0)]
    monkeypatch.setitem(registry.FEATURES, "failed", registry.Feature("failed", {}))
    ((_, broken),) = broken_proofs(model, argus, [padding], tmp_path)
    assert broken > 100


def test_a_stored_model_claims_only_what_holds(tmp_path):
    proven, broken = zip(*broken_proofs(STORED, argus, ATTACKERS, tmp_path), strict=True)
    assert proven[0] > 50
    assert broken == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("attacker", ATTACKERS)
@pytest.mark.parametrize("seed", [0, 1])
def test_every_feature_stays_within_its_declared_range(tmp_path, attacker, seed):
    """Stricter than any one model's verdicts. Retries may part, which changes a flow's sizes."""
    attack, names = attacker.__name__, list(registry.FEATURES)
    if retries := bool(seed):
        names = [*registry.PRESENCE, *registry.PERIODICITY, *registry.SERVICE, *registry.ISOLATION]

    def described(rows):
        flows = stoutflow.read_flows(written(rows, argus, tmp_path))
        features = add_derived_sizes(
            compute_flow_features(flows, NetworkPrevalence.of(flows, LocalNetworks.given(LOCAL)))
        )
        return features.hstack(flows.select(KEY)).unique(KEY, keep="first", maintain_order=True)

    # One host attacks: others acting in concert could vouch for its servers' neighbourhood.
    rows = [row | {"label": row["dst_ip"].startswith("100.")} for row in recorded(retries)]
    before = described(rows).filter(pl.col("dst_ip").str.starts_with("100."))
    if attack in registry.UNPROVABLE_COLUMNS:
        before = before.filter(~pl.col(registry.UNPROVABLE_COLUMNS[attack]))
    after = described(attacked(rows, attacker, seed))
    after = before.select(KEY).join(after, on=KEY, maintain_order="left")
    low, high = registry.compute_feature_bounds(before, names, attack)
    assert after.height == before.height > 100
    assert [n for n in names if not after[n].is_between(low[n], high[n]).all()] == []
