"""`flows` against two other meters: python benchmarks/meter.py CAPTURE [PYTHON_WITH_NFSTREAM]

Needs nfpcapd (Debian's nfdump package). NFStream is copyleft: keep it in an environment of its own.
"""

import sys
import tempfile
from pathlib import Path

from timing import STOUTFLOW, goal, race, run

NFSTREAM_SCRIPT = (
    "import sys, nfstream; nfstream.NFStreamer(sys.argv[1], n_dissections=0).to_csv(sys.argv[2])"
)
DOUBLING_SCRIPT = """
import sys
from stoutflow.meter.packets import packets_of
with open(sys.argv[2], "wb") as file:
    for block in packets_of([sys.argv[1]]):
        file.writelines([block.data] * 2)
"""

capture = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    output = ["-o", directory / "flows.parquet"]
    flows = [*STOUTFLOW, "flows", capture, *output]
    run(flows)  # warms Numba's cache and the page cache
    costs = race({"flows": flows, "nfpcapd": ["nfpcapd", "-r", capture, "-w", directory]}, rounds=5)
    baseline = costs["flows"]
    goal("flows / nfpcapd", baseline.seconds / costs["nfpcapd"].seconds, 1)
    goal("flows memory, MB", baseline.megabytes, 600)

    if len(sys.argv) > 2:
        peer = race(
            {"NFStream": [sys.argv[2], "-c", NFSTREAM_SCRIPT, capture, directory / "x.csv"]},
            rounds=1,
        )
        goal("flows / NFStream", baseline.seconds / peer["NFStream"].seconds, 0.1)

    # Each block is written twice: double the bytes, for nearly the same flows.
    doubled_capture = directory / "longer.pcap"
    run([sys.executable, "-c", DOUBLING_SCRIPT, capture, doubled_capture])
    doubled = race({"doubled": [*STOUTFLOW, "flows", doubled_capture, *output]}, rounds=1)
    goal("memory, doubled / single", doubled["doubled"].megabytes / baseline.megabytes, 1.15)
