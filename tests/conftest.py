import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

os.environ["STOUTFLOW_CONFIG"] = ""  # the developer's own must not change any test
os.environ.pop("STOUTFLOW_ALERTS", None)  # nor may a test post to the developer's chat

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests already run side by side

# Commands run in child processes, where pytest's `filterwarnings` does not apply.
# The tests' fork servers have idle library threads, of which `os.fork` warns.
os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning,error::FutureWarning,ignore:This process"

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as failed if CI is set."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def data():
    """The folder of public research data, which is not part of the project."""
    folder = Path(os.environ.get("STOUTFLOW_DATA", SHARED / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared/data, or in STOUTFLOW_DATA")
    return folder
