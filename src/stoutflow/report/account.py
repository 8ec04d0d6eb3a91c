"""The account of what was read, in words. Commands that print no report give it too."""

from stoutflow.flows.ledger import Ledger, SkippedRecords
from stoutflow.formatting import format_count


def records(ledger: Ledger) -> str:
    files, copies = ledger.known_files, ledger.joining.copies
    known = f"; {format_count(files, 'file')} already in the state" if files else ""
    dropped = f" ({copies:,} of them dropped as copies)" if copies else ""
    return f"{ledger.read:,} read, {ledger.used:,} used{dropped}, {ledger.skipped:,} skipped{known}"


def skipped(reason: str, entry: SkippedRecords) -> str:
    """One reason for skipping, with the lines to look at if they are damaged."""
    more = ", ..." if entry.count > len(entry.examples) else ""
    lines = f" ({', '.join(entry.examples)}{more})" if entry.examples and entry.damaged else ""
    return f"{format_count(entry.count, 'record')}: {reason}{lines}"
