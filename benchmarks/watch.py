"""`watch` on a followed log, over UDP, and under floods: python benchmarks/watch.py LARGE_LOG

All traffic is synthetic NetFlow sent to this script's own `watch` on loopback.
"""

import socket
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
from timing import STOUTFLOW, counts, goal, race, run

RATE, SECONDS, PER_DATAGRAM = 50_000, 30, 30
V5_HEADER = np.dtype(">u2,>u2,>u4,>u4,>u4,>u4,>u4")
V5_RECORD = np.dtype(">u4,>u4,V8,>u4,>u4,>u4,>u4,>u2,>u2,u1,u1,u1,V9")


def start_watch(directory: Path, *args: object) -> subprocess.Popen[str]:
    options = ["--state", directory / "state", "--alerts", directory / "eve", *args]
    command = [*STOUTFLOW, "watch", *map(str, options)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def measure_udp_loss(directory: Path) -> None:
    rng = np.random.default_rng(0)
    records = np.zeros((RATE * SECONDS // PER_DATAGRAM, PER_DATAGRAM), V5_RECORD)
    records["f0"] = 0x0A000000 + rng.integers(1000, size=records.shape)
    records["f1"] = 0xC6120000 + rng.zipf(1.3, records.shape) % 100_000
    records["f3"], records["f4"], records["f5"], records["f6"] = 5, 500, 1000, 2000
    records["f7"], records["f8"] = rng.integers(32768, 65536, records.shape), 443
    records["f10"], records["f11"] = 0x1B, 6
    with start_watch(directory, "--listen", 0, "--every", "10s") as watch:
        port = int(watch.stderr.readline().rstrip(".\n").split()[-1])
        with socket.socket(type=socket.SOCK_DGRAM) as exporter:
            start_time = time.monotonic()
            for number, batch in enumerate(records):
                time.sleep(max(start_time + number * PER_DATAGRAM / RATE - time.monotonic(), 0))
                header = (5, PER_DATAGRAM, 2000, int(time.time()), 0, number * PER_DATAGRAM, 0)
                datagram = np.array(header, V5_HEADER).tobytes() + batch.tobytes()
                exporter.sendto(datagram, ("127.0.0.1", port))
        elapsed_seconds = time.monotonic() - start_time
        watch.terminate()
        watch.communicate()
    goal(
        f"flows lost at {records.size / elapsed_seconds:,.0f} a second",
        records.size - counts(directory / "state")["read"],
        0,
    )


def measure_alert_delay(directory: Path, log: Path) -> None:
    """A sweep that is appended after two hours of the log."""
    with log.open() as file:
        rows = list(islice(file, 560_000))
    followed, cut = directory / "log.csv", 1 + next(n for n, r in enumerate(rows) if " 11:50:" in r)
    followed.write_text("".join(rows[:cut]))
    with start_watch(directory, followed, "--window", "1h", "--every", "1s") as watch:
        while counts(directory / "state").get("read") != cut - 1:
            time.sleep(0.1)
        probe = rows[cut].split(",")
        probe[1:9] = "0", "tcp", "10.9.9.9", "50000", "->", "", "445", "S_"
        probe[11:14] = "1", "60", "60"
        scan = [",".join([*probe[:6], f"10.1.0.{n}", *probe[7:]]) for n in range(250)]
        end = 100 + next(n for n, row in enumerate(rows) if " 12:00:" in row)
        with followed.open("a") as file:
            file.writelines([*scan, *rows[cut:end]])
        append_time = time.monotonic()
        while "10.9.9.9" not in (directory / "eve").read_text():
            time.sleep(0.05)
        goal("seconds from a sweep to its alert", time.monotonic() - append_time, 5)
        watch.terminate()
        watch.communicate()


def write_flood(directory: Path, rows: int) -> Path:
    """Every flow is between new addresses, and time stands still."""
    path = directory / f"flood-{rows}.csv"
    with path.open("w") as file:
        file.write("StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,TotPkts,TotBytes,SrcBytes\n")
        for n in range(rows):
            low = f"{n >> 16}.{n >> 8 & 255}.{n & 255}"
            file.write(f"1715932800,0,udp,240.{low},5000,10.{low},53,1,60,60\n")
    return path


def main(log: Path, directory: Path) -> None:
    watch = [*STOUTFLOW, "watch", "--once"]
    with log.open() as file:
        rows = sum(1 for _ in file) - 1
    costs = race(
        {
            "watch": [*watch, log, "--state", directory / "follow"],
            "scan": [*STOUTFLOW, "scan", log],
        },
        rounds=1,
    )
    print(f"watch / scan: {costs['watch'].seconds / costs['scan'].seconds:.2f}")
    goal("seconds for 100,000 flows", costs["watch"].seconds * 100_000 / rows, 1)
    small, large = (run([*watch, write_flood(directory, n)]) for n in (600_000, 3_000_000))
    goal("memory, flood of 3 / 0.6 million addresses", large.megabytes / small.megabytes, 1.25)
    for name in ("udp", "delay"):
        (directory / name).mkdir()
    measure_udp_loss(directory / "udp")
    measure_alert_delay(directory / "delay", log)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
