"""CPU time per record of each format, against Zeek's: python benchmarks/formats.py [NAME...]

The logs are of synthetic offices. A record is the format's unit: a line, an object, or an Azure
tuple. Name logs are compared with Zeek's dns log, and the others with its conn log.
"""

import gc
import io
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import polars as pl
from timing import goal

from stoutflow.flows.ledger import Ledger
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import LogReader, ReadStatus

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import packets
import vendors

HOST_COUNT, OFFICE_COUNT, ROUND_COUNT, MAX_RATIO = 250, 2, 3, 3.0


def format_zeek_dns(lookups: list[tuple], as_json: bool) -> str:
    events = [
        {
            **{"ts": timestamp.timestamp(), "uid": f"C{n:017}", "id.orig_h": client},
            **{"id.orig_p": 1024 + n % 60000, "id.resp_h": vendors.RESOLVER, "id.resp_p": 53},
            **{"proto": "udp", "query": name, "qtype_name": "A", "rcode": 0},
            "answers": [answer] if as_json else answer,
        }
        for n, (timestamp, client, name, answer) in enumerate(lookups)
    ]
    if as_json:
        return vendors.objects(events)
    header = "\t".join(["#separator \\x09\n#fields", *events[0]])
    return vendors.text([header, *("\t".join(map(str, event.values())) for event in events)])


def aws_parquet(rows: list[dict]) -> bytes:
    table = pl.read_csv(vendors.aws(rows).encode(), separator=" ")
    table.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def zeek_in_zip(rows: list[dict]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("conn.log", vendors.zeek_tsv(rows))
    return buffer.getvalue()


def nfcapd(rows: list[dict]) -> bytes:
    endpoints = ("src_ip", "src_port", "dst_ip", "dst_port")
    syn_packets = [
        (n / 1000, packets.build_tcp(*map(row.get, endpoints), 2)) for n, row in enumerate(rows)
    ]
    with tempfile.TemporaryDirectory() as directory:
        (capture := Path(directory, "in.pcap")).write_bytes(
            packets.build_pcap(packets.add_ethernet(syn_packets))
        )
        subprocess.run(["nfpcapd", "-r", capture, "-w", directory], check=True, capture_output=True)
        return max((path.read_bytes() for path in Path(directory).glob("nfcapd.*")), key=len)


def get_cpu_seconds() -> float:
    """Include child processes, such as nfdump."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_record_cost(path: Path, record_count: int | None) -> float:
    """Return microseconds per record."""
    gc.collect()
    ledger, started = Ledger(), get_cpu_seconds()
    for _ in LogReader(ReadOptions(names=True), ReadStatus(ledger)).read_inputs(path):
        pass
    return 1e6 * (get_cpu_seconds() - started) / (record_count or ledger.read)


rows = [row for seed in range(OFFICE_COUNT) for row in vendors.network(seed, HOST_COUNT)]
lookups = vendors.lookups(rows)
writers = [
    w for w in vendors.WITH_SIZES if w not in (vendors.aws_at_both_ends, vendors.gcp_at_both_ends)
]
writers += [*vendors.WITHOUT_SIZES, vendors.squid, *vendors.RESOLVERS, aws_parquet, zeek_in_zip]
writers += [nfcapd] * bool(shutil.which("nfpcapd"))
with tempfile.TemporaryDirectory() as temporary_directory:
    baselines = {}
    for kind, names, text in (
        ("text", False, vendors.zeek_tsv(rows)),
        ("JSON", False, vendors.zeek_json(rows)),
        ("text", True, format_zeek_dns(lookups, False)),
        ("JSON", True, format_zeek_dns(lookups, True)),
    ):
        baselines[kind, names] = Path(temporary_directory, f"peer{len(baselines)}")
        baselines[kind, names].write_text(text)
    for write in (w for w in writers if w.__name__ in sys.argv[1:] or not sys.argv[1:]):
        content = write(lookups if write in vendors.RESOLVERS else rows)
        content = content.encode() if isinstance(content, str) else content
        (log := Path(temporary_directory, "log")).write_bytes(content)
        # XML is compared with JSON, and so is nfcapd, which is read through JSON.
        kind = "JSON" if content.rstrip()[-1] in b"}]>" or write is nfcapd else "text"
        names = write in (*vendors.RESOLVERS, vendors.squid)
        baseline = baselines[kind, names], len(lookups) if names else None
        samples = [
            (measure_record_cost(log, None), measure_record_cost(*baseline))
            for _ in range(ROUND_COUNT)
        ]
        actual, reference = map(min, zip(*samples, strict=True))
        goal(
            f"{write.__name__:24} {actual:5.2f} us / Zeek's {kind} {reference:4.2f} us",
            actual / reference,
            MAX_RATIO,
        )
