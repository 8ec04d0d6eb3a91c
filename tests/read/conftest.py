import pytest

from stoutflow.flows.ledger import Ledger
from stoutflow.flows.schema import RECORD_SCHEMA
from stoutflow.read.options import ReadOptions
from stoutflow.read.reader import read_records

ALWAYS_SIZED = ("Zeek", "Argus", "Suricata", "nfdump", "NFStream", "stoutflow", "capture")


@pytest.fixture
def read(tmp_path):
    """Read paths, or text or bytes as one file, and return the records and the ledger."""

    def read_inputs(*inputs, **options):
        if isinstance(content := inputs[0], bytes) or "\n" in str(content):
            inputs = [tmp_path / "log"]
            inputs[0].write_bytes(content if isinstance(content, bytes) else content.encode())
        ledger = Ledger()
        records = read_records(inputs, ledger, ReadOptions(**options))
        assert records.schema == RECORD_SCHEMA
        assert ledger.used == records.height == sum(source.records for source in ledger.sources)
        never_null = ["start", "src_ip", "dst_ip", "proto"]
        if all(source.format.startswith(ALWAYS_SIZED) for source in ledger.sources):
            never_null += ["src_bytes", "dst_bytes"]
        for name in [*never_null, "one_way", "opened", "continues"]:
            assert not records[name].has_nulls()
        return records, ledger

    return read_inputs
