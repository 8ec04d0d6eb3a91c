"""What each signal and each public list contributes: the figures with it left out.

    ablation.py CAMPUS DIRECTORY...

CAMPUS is the output of campus.py. Each directory is as for field.py, such as the output of
disguise.py. Prints a Markdown table, summed over the directories.
"""

import contextlib
import io
import json
import math
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import judge
from field import Json, grade, is_about, prepare

from stoutflow.analysis.findings import AnalysisResult
from stoutflow.context import lists
from stoutflow.execution.executor import Task
from stoutflow.execution.flows import FlowDataset, open_flows
from stoutflow.read.options import ReadOptions
from stoutflow.report.json import as_json
from stoutflow.run.scanner import Scanner, ScanOptions

LISTS = {
    "Popular sites": lists.POPULAR,
    "Top million": [lists.KNOWN],
    "Dynamic DNS": [lists.DYNAMIC_DNS],
    "Abused services": [lists.ABUSED],
    "Own-address services": [lists.OWN_ADDRESS],
    "Public resolvers": lists.RESOLVERS,
}
COLUMNS = ("found", "high", "first", "mean score", "false high", "false medium", "false low")
COLUMNS += ("campus top 20", "campus medium")
BASELINE = Scanner.load(ScanOptions())


def create_list_ablations(scratch: Path) -> dict[str, Scanner]:
    """A list is left out by supplying an empty one."""
    for title, names in LISTS.items():
        for name in names:
            (scratch / title / name).mkdir(parents=True)
            (scratch / title / name / "list.json").write_text('{"list": []}')
    return {title: replace(BASELINE, lists=lists.PublicLists(scratch / title)) for title in LISTS}


def analyze_dataset(
    scanner: Scanner, dataset: FlowDataset, aggregates: list[Task]
) -> AnalysisResult:
    options = scanner.create_analysis_options(-math.inf, dataset.mac_observations, dataset.zones)
    return scanner.analyze(
        aggregates,
        options,
        dataset.executor,
        dataset.progress,
        lambda: contextlib.nullcontext(dataset),
    )


def rank_hosts(
    result: AnalysisResult, dataset: FlowDataset, without: Collection[str] = ()
) -> list[Json]:
    """Return the report's hosts, as if the signals in `without` had not run."""
    findings = [finding for finding in result.findings if finding.signal not in without]
    report = BASELINE.build_report(
        replace(result, findings=findings), dataset.ledger, dataset.zones
    )
    return as_json(report)["hosts"]


def iter_rankings(
    path: Path, reading: ReadOptions, scanners: dict[str, Scanner]
) -> Iterator[tuple[str, list[Json]]]:
    """Yield the hosts of each ablation. Signals are independent, so one analysis serves all."""
    with open_flows(path, reading) as dataset:
        aggregates = dataset.aggregate()
        result = analyze_dataset(BASELINE, dataset, aggregates)
        yield "Nothing", rank_hosts(result, dataset)
        for signal in BASELINE.signals:
            if signal.outbound and not {"history", "indicators", "model"} & set(signal.needs):
                yield f"`{signal.name}`", rank_hosts(result, dataset, [signal.name])
        for title, scanner in scanners.items():
            ablated = (
                analyze_dataset(scanner, dataset, aggregates) if dataset.has_events else result
            )
            yield title, rank_hosts(ablated, dataset)


def grade_hosts(name: str, case: Json, hosts: list[Json]) -> Counter[str]:
    findings = [item | {"host": host["ip"]} for host in hosts for item in host["evidence"]]
    findings.sort(key=lambda item: -item["score"])
    with contextlib.redirect_stdout(io.StringIO()):
        counters = grade(name, case, findings)
    if "bad" in case:
        true_findings = (
            f for f in findings if f["host"] in case["infected"] and is_about(f, case["bad"])
        )
        counters["score"] = next((item["score"] for item in true_findings), 0)
    else:
        counters["false low"] = sum(0.2 <= item["score"] < 0.5 for item in findings)
    return counters


def main(campus: Path, directories: list[Path], scratch: Path) -> None:
    scanners, totals = (
        create_list_ablations(scratch / "lists"),
        defaultdict[str, Counter[str]](Counter),
    )
    for directory in directories:
        case_by_name = json.loads((directory / "cases.json").read_text())
        cases = {directory / name: case for name, case in case_by_name.items()}
        captures = sorted((directory.parent / "captures/apps").glob("*"))
        cases |= {capture: {"kind": "application"} for capture in captures}
        for source, case in cases.items():
            copy = prepare(source, case, scratch / directory.name)
            for title, hosts in iter_rankings(copy, ReadOptions(names=True), scanners):
                totals[title] += grade_hosts(source.name, case, hosts)
    for path in sorted(campus.glob("rank-*.binetflow")):
        infected = json.loads(path.with_suffix(".truth.json").read_text())["infected"]
        flows = judge.write_unlabelled(scratch / "flows.binetflow", *judge.read(path))
        for title, hosts in iter_rankings(flows, ReadOptions(judge.LOCAL[1:]), scanners):
            totals[title]["campus top 20"] += sum(h["ip"] in infected for h in hosts[: judge.TOP])
            totals[title]["campus medium"] += sum(
                host["ip"] in infected and host["score"] >= 0.5 for host in hosts
            )
    print("| Left out | " + " | ".join(name.capitalize() for name in COLUMNS) + " |")
    print("|---" * (len(COLUMNS) + 1) + "|")
    for title, counters in totals.items():
        for level in ("high", "medium"):
            counters[f"false {level}"] = (
                counters[f"computers {level}"] + counters[f"devices {level}"]
            )
        counters["mean score"] = round(counters["score"] / counters["all"], 3)
        print(f"| {title} | " + " | ".join(str(counters[name]) for name in COLUMNS) + " |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])], Path(name))
