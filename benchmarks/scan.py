"""`scan` against pandas merely loading the same logs: python benchmarks/scan.py INPUT [ROUNDS]

INPUT is an Argus CSV, as from `enlarge.py flows`, or a directory of Zeek logs, as from office.py.
The fixed cost of a scan is measured on the field case `lumma`.
"""

import sys
from pathlib import Path

from data import DATA
from timing import STOUTFLOW, goal, race

LOAD = """
import pathlib, sys
sys.modules["pyarrow"] = None  # pandas as it installs by default
import pandas
given = pathlib.Path(sys.argv[1])
if given.is_file():
    pandas.read_csv(given)
for log in given.rglob("*.log.gz"):
    pandas.read_csv(log, sep="\\t", skiprows=3, header=None, low_memory=False)
"""

log, *rounds = sys.argv[1:]
costs = race(
    {
        "scan": [*STOUTFLOW, "scan", log],
        "pandas.read_csv": [sys.executable, "-c", LOAD, log],
        "small scan": [*STOUTFLOW, "scan", DATA / "field/lumma"],
        "import polars": [sys.executable, "-c", "import polars"],
        "--help": [*STOUTFLOW, "--help"],
    },
    *map(int, rounds),
)
max_ratio = 1.0 if Path(log).is_dir() else 1.25
goal("scan / read_csv", costs["scan"].seconds / costs["pandas.read_csv"].seconds, max_ratio)
goal("scan memory, GB", costs["scan"].megabytes / 1000, 1.2)
goal("small scan / import polars", costs["small scan"].seconds / costs["import polars"].seconds, 4)
goal("--help, seconds", costs["--help"].seconds, 0.3)
