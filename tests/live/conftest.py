import signal

import pytest
from watching import HEADER, LINES

from stoutflow.cli import app


@pytest.fixture
def log(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/flows.csv").write_text(HEADER + "".join(LINES))
    return tmp_path / "logs/flows.csv"


@pytest.fixture
def watch(monkeypatch, capsys):
    """Run the command in this process, and return its captured output."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*args):
        app(["watch", *map(str, args)], standalone_mode=False)
        return capsys.readouterr()

    return run
