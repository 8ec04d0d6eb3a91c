"""Measure whether padded replies or a faked role hide the intrusions that field.py finds.

    suppression.py [DIR] [--only TEXT]... [--attack NAME]... [--prepared DIR]

Each case is read once. For each attack, its flows are changed in memory and scanned again:

    padding-*   the attacker's servers add 30 MB, or a random amount up to that, to each flow that
                they answered, and the client acknowledges it
    the others  each infected host adds decoys that imitate one role, spread over the recording.
                Where a role needs clients, the attacker is assumed to spoof or to own them.
                In peers-sustained it returns to 120 answering TCP peers all the time, as a real
                peer-to-peer client does

An intrusion stays found if a true finding, as field.py defines it, is still medium or more. The
last line printed is the summary, as JSON. `role_earned` counts the cases that then had the role.
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from data import DATA
from field import MEDIUM, Json, is_about, prepare

from stoutflow.context.assets import MAIL, NAT, P2P, POLLER, PROXY, RESOLVER
from stoutflow.errors import InputError
from stoutflow.execution.flows import FlowDataset
from stoutflow.flows.encoding import encode_text
from stoutflow.flows.schema import RECORD_SCHEMA, conform_to_schema
from stoutflow.read.logs import Batch
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader, ReadStatus
from stoutflow.report.json import as_json
from stoutflow.run.scanner import Scanner, ScanOptions

MAX_PADDING_BYTES, SEGMENT_BYTES, ACK_BYTES = 30_000_000, 1460, 54
ROLE_BY_ATTACK = {
    **dict.fromkeys(("peers-unanswered", "peers-udp", "peers-tcp", "peers-sustained"), P2P),
    **{"resolver": RESOLVER, "mail": MAIL, "proxy": PROXY, "nat": NAT, "poller": POLLER},
}
ATTACKS = ("padding-full", "padding-random", *ROLE_BY_ATTACK)
OPTIONS = ReadOptions(names=True)

type Endpoints = tuple[str, str, str, int]  # client, server, protocol, port


@dataclass(frozen=True)
class Recording:
    flows: pl.DataFrame
    other_batches: list[Batch]  # events and MAC observations

    @classmethod
    def read(cls, path: Path) -> Recording:
        with FlowDataset(OPTIONS) as dataset:
            batches = list(LogReader(OPTIONS, ReadStatus(dataset.ledger)).read_inputs([path]))
            for batch in batches:
                dataset.add(batch)
            return cls(dataset.collect(), [batch for batch in batches if batch.table != "records"])

    def scan_flows(self, flows: pl.DataFrame) -> list[Json]:
        """Return the ranked hosts of a scan of `flows`, with the recording's events."""
        with FlowDataset(OPTIONS) as dataset:
            records = encode_text(conform_to_schema(flows, RECORD_SCHEMA))
            dataset.add(Batch("records", records.with_columns(source=pl.lit(0, pl.UInt32))))
            for batch in self.other_batches:
                dataset.add(batch)
            hosts: list[Json] = as_json(Scanner.load(ScanOptions()).scan(dataset))["hosts"]
        return hosts


def select_true_findings(hosts: list[Json], case: Json) -> list[Json]:
    infected = (host for host in hosts if host["ip"] in case["infected"])
    return [item for host in infected for item in host["evidence"] if is_about(item, case["bad"])]


def pad_replies(
    flows: pl.DataFrame, case: Json, servers: set[str], sizes: pl.Series
) -> pl.DataFrame:
    """Add `sizes` to the answered flows from the infected hosts to `servers`."""
    is_padded = pl.col("src_ip").is_in(case["infected"]) & pl.col("dst_ip").is_in(servers)
    is_padded &= ~pl.col("outcome").is_in(["unanswered", "refused"])
    added_bytes = is_padded * pl.lit(sizes)
    segment_count = added_bytes // SEGMENT_BYTES
    ack_count = segment_count // 2 * (pl.col("proto") == "tcp")
    return flows.with_columns(
        pl.col("dst_bytes") + added_bytes,
        pl.col("dst_packets") + segment_count,
        pl.col("src_bytes") + ack_count * ACK_BYTES,
        pl.col("src_packets") + ack_count,
        pl.col("packets") + segment_count + ack_count,
    )


def list_decoy_endpoints(attack: str, host: str) -> Iterator[Endpoints]:
    """External addresses are in the benchmarking range, 198.18.0.0/15."""
    external = [
        f"198.{18 + index % 2}.{index // 2 % 256}.{1 + index // 512}" for index in range(600)
    ]
    neighbors = [f"{host.rpartition('.')[0]}.{index}" for index in range(240, 246)]
    match attack:
        case "peers-unanswered" | "peers-udp" | "peers-tcp":
            proto = "tcp" if attack == "peers-tcp" else "udp"
            for index, server in enumerate(external[:120]):
                yield host, server, proto, 20000 + 137 * index
        case "peers-sustained":
            yield from list(list_decoy_endpoints("peers-tcp", host)) * 5
        case "resolver":
            yield from ((host, server, "udp", 53) for server in external[:60])
            yield from ((client, host, "udp", 53) for client in neighbors)
        case "mail":
            yield from ((client, host, "tcp", 25) for client in external[:6])
        case "proxy":
            yield from ((host, server, "tcp", 443) for server in external[:60])
            yield from ((client, host, "tcp", 3128) for client in neighbors)
        case "nat":
            yield from ((host, server, "tcp", 443) for server in external * 10)
        case "poller":
            yield from ((host, server, "udp", 161) for server in neighbors * 20)


def add_decoys(flows: pl.DataFrame, case: Json, attack: str) -> pl.DataFrame:
    rows = [row for host in case["infected"] for row in list_decoy_endpoints(attack, host)]
    decoys = pl.DataFrame(rows, ["src_ip", "dst_ip", "proto", "dst_port"], orient="row")
    rng, is_answered = np.random.default_rng(0), attack != "peers-unanswered"
    times = flows["start"].dt.epoch("us").to_numpy()
    packet_count = pl.when(pl.col("proto") == "tcp").then(6).otherwise(1)
    decoys = decoys.with_columns(
        start=pl.Series(rng.integers(times.min(), times.max() + 1, len(rows))),
        src_port=pl.Series(rng.integers(32768, 61000, len(rows))),
        duration=0.2 * is_answered,
        packets=packet_count * (1 + is_answered),
        src_packets=packet_count,
        dst_packets=packet_count * is_answered,
        src_bytes=packet_count * 120,
        dst_bytes=packet_count * 300 * is_answered,
        byte_layer=pl.lit("frame"),
        outcome=pl.lit("closed" if is_answered else "unanswered"),
    )
    # A sensor that misses the host's requests misses those of its decoys too.
    if flows.filter(pl.col("src_ip").is_in(case["infected"]))["src_bytes"].median() == 0:
        decoys = decoys.with_columns(src_bytes=0, src_packets=0, packets="dst_packets")
    return pl.concat([flows, conform_to_schema(decoys, flows.schema)], how="vertical_relaxed")


def measure_case(path: Path, case: Json, attacks: list[str]) -> Counter[str]:
    recording = Recording.read(path)
    flows, counts = recording.flows, Counter[str]()
    findings = select_true_findings(recording.scan_flows(flows), case)
    score = max((item["score"] for item in findings), default=0.0)
    if score < MEDIUM:
        return counts
    counts["found"], losses = 1, []
    servers = {*case["bad"], *(peer for item in findings for peer in item["peers"])}
    servers |= {proxy for item in findings if 53 not in item["ports"] for proxy in item["via"]}
    for attack in attacks:
        if attack in ROLE_BY_ATTACK:
            changed = add_decoys(flows, case, attack)
        else:
            min_bytes = MAX_PADDING_BYTES if attack == "padding-full" else 0
            sizes = np.random.default_rng(0).integers(min_bytes, MAX_PADDING_BYTES + 1, len(flows))
            changed = pad_replies(flows, case, servers, pl.Series(sizes))
        hosts = recording.scan_flows(changed)
        new_score = max((item["score"] for item in select_true_findings(hosts, case)), default=0.0)
        roles = {role for host in hosts if host["ip"] in case["infected"] for role in host["roles"]}
        counts[attack] += new_score >= MEDIUM
        counts[f"role {attack}"] += ROLE_BY_ATTACK.get(attack) in roles
        if new_score < MEDIUM:
            losses.append(f"{attack} {new_score:.2f}")
    print(f"{path.name:22} {score:.2f}", f"lost to {', '.join(losses)}" * bool(losses), flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path, nargs="?", default=DATA / "field")
    parser.add_argument("--only", action="append", help="only the cases of this name or kind")
    parser.add_argument("--attack", action="append", choices=ATTACKS, help="only this attack")
    parser.add_argument("--prepared", type=Path, help="reuse the copies that field.py --keep left")
    args = parser.parse_args()
    attacks, counts = args.attack or list(ATTACKS), Counter[str]()
    for name, case in json.loads((args.directory / "cases.json").read_text()).items():
        if "bad" not in case or (args.only and not {name, case["kind"]} & set(args.only)):
            continue
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = (
                args.prepared / name
                if args.prepared
                else prepare(args.directory / name, case, Path(temporary_directory))
            )
            try:
                counts += measure_case(path, case, attacks)
            except InputError as error:
                print(f"{name}: {error}")
                counts["refused"] += 1
    summary = {
        "found": counts["found"],
        "refused": counts["refused"],
        "still_found": {attack: counts[attack] for attack in attacks},
        "role_earned": {name: counts[f"role {name}"] for name in attacks if name in ROLE_BY_ATTACK},
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
