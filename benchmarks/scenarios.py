"""Scan whole CTU-13 scenarios without their labels, and print how each bot is rated.

    scenarios.py [FILE...] [--verbose]

Each FILE is a labelled .binetflow, plain or .xz; the default is scenarios 5, 11 and 12. The bots
are the local sources of flows that are labelled From-Botnet. The other hosts are unlabelled, not
known to be benign. The last line printed is the summary, as JSON.
"""

import argparse
import json
import lzma
import tempfile
from collections import Counter
from pathlib import Path

from data import DATA

import stoutflow
from stoutflow.signals.core.finding import MEDIUM, get_severity

LOCAL_NETWORK, LOCAL_PREFIX = "147.32.0.0/16", "147.32."
MAX_RANK = 20
SOURCE_INDEX = 3


def remove_labels(path: Path, output_path: Path) -> set[str]:
    """Copy `path` to `output_path` without its last column, and return the bots' addresses."""
    bots = set()
    open_file = lzma.open if path.suffix == ".xz" else open
    with open_file(path, "rt") as lines, output_path.open("w") as output:
        for line in lines:
            record, _, label = line.rpartition(",")
            output.write(record + "\n")
            if "From-Botnet" in label:
                bots.add(record.split(",")[SOURCE_INDEX])
    return {address for address in bots if address.startswith(LOCAL_PREFIX)}


def grade_scenario(path: Path, is_verbose: bool) -> Counter[str]:
    """Print each bot's rank and score. Return the counts of bots, and of other rated hosts."""
    with tempfile.TemporaryDirectory() as directory:
        bots = remove_labels(path, unlabelled_path := Path(directory, "flows.binetflow"))
        hosts = stoutflow.scan(unlabelled_path, local=LOCAL_NETWORK).hosts
    counts = Counter(bots=len(bots), bots_found=0, other_high=0, other_medium=0)
    print(f"{path.name}: {len(hosts)} hosts")
    for rank, host in enumerate(hosts, 1):
        is_bot, severity = host.ip in bots, get_severity(host.score)
        if is_bot:
            counts["bots_found"] += host.score >= MEDIUM and rank <= MAX_RANK
        elif host.score >= MEDIUM:
            counts[f"other_{severity}"] += 1
        if is_bot or (is_verbose and host.score >= MEDIUM):
            kind = "bot" if is_bot else "other"
            print(f"  {kind:5} {host.ip:15} rank {rank:3}  score {host.score:.2f}  {severity}")
            for finding in host.evidence[:4] if is_verbose else ():
                print(f"      {finding.score:.2f} {finding.signal}: {finding.summary}")
    for address in sorted(bots - {host.ip for host in hosts}):
        print(f"  bot   {address:15} not ranked")
    print(f"  other hosts: {counts['other_high']} high, {counts['other_medium']} medium")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print the findings too")
    arguments = parser.parse_args()
    paths = arguments.files or sorted((DATA / "ctu13-scenarios").glob("*.binetflow.xz"))
    if not paths:
        parser.error(f"no scenario in {DATA / 'ctu13-scenarios'}: set STOUTFLOW_DATA or give FILE")
    totals = Counter[str]()
    for path in paths:
        totals.update(grade_scenario(path, arguments.verbose))
    print(json.dumps(totals))
