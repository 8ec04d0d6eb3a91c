import pytest

from stoutflow.execution.flows import open_flows
from stoutflow.read.options import ReadOptions


@pytest.fixture
def metered(tmp_path):
    """The flows and the ledger of files with the given contents."""

    def run(*contents):
        paths = [tmp_path / f"capture{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        with open_flows(paths, ReadOptions()) as store:
            return store.collect(), store.ledger

    return run
