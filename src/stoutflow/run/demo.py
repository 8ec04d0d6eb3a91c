"""`demo`: a scan of the synthetic network."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from stoutflow.demo.capture import demo_capture
from stoutflow.demo.network import BEACON, DESIGNER, INFECTED, demo_flows, demo_lookups, write_days
from stoutflow.run.review import DecisionInput, Review
from stoutflow.run.scan import scan
from stoutflow.run.scanner import ScanOptions
from stoutflow.triage.result import ScanReport


def scan_demo(details: bool) -> ScanReport:
    with TemporaryDirectory(prefix="stoutflow-") as directory:
        capture = Path(directory, "synthetic-office.pcap")
        flows = demo_flows()
        capture.write_bytes(demo_capture(flows, demo_lookups(flows)))
        report = scan(capture, ScanOptions(details=details))
    report.input.sources[0].name = capture.name  # its directory has been removed
    planted = "; ".join(f"{ip}, {description}" for ip, description in INFECTED.items())
    notes = (*report.notes, f"The infections planted in this network: {planted}.")
    return replace(report, synthetic=True, notes=notes)


@contextmanager
def open_demo_review() -> Iterator[Review]:
    """Open a temporary state with some days of the synthetic network, and two decisions."""
    with TemporaryDirectory(prefix="stoutflow-") as directory:
        (logs := Path(directory, "logs")).mkdir()
        write_days(logs, time.time() - (time.time() - 12 * 3600) % 86400)  # the latest noon
        scan(logs, ScanOptions(state=Path(directory, "state"), synthetic=True))
        review = Review(Path(directory, "state"))
        for host, choice in {
            DESIGNER: DecisionInput("harmless", "host", "The CAD package checks its licence."),
            BEACON: DecisionInput(
                "malicious", note="Confirmed on the machine, which is to be rebuilt."
            ),
        }.items():
            findings = (entry.finding for entry in review.get_snapshot().entries.values())
            review.append_decisions(
                [
                    choice.create_decision(
                        next(finding for finding in findings if finding.selector.host == host)
                    )
                ]
            )
        yield review
