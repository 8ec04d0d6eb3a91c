import gzip
from dataclasses import replace

import pytest
from command import stoutflow
from packets import build_pcap, build_tcp_session

from stoutflow.cli import app
from stoutflow.errors import InputError
from stoutflow.evade.packets import obfuscate_capture
from stoutflow.evade.techniques import TECHNIQUES

RECORDED = gzip.compress(build_pcap(build_tcp_session(0, [bytes(5000), b"done"])))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in.pcap").write_bytes(RECORDED)
    (tmp_path / "notes.txt").write_text("no capture at all\n")
    return tmp_path


def test_options_overrule_the_technique(folder):
    words = "obfuscate in.pcap -o out.pcap --technique o --mtu 500 --loss 0 --seed 3"
    said = stoutflow(*words.split(), cwd=folder).stderr
    given = replace(TECHNIQUES["o"], mtu=500, loss=0)
    summary = obfuscate_capture(folder / "in.pcap", folder / "expected", given, 3)
    assert (folder / "out.pcap").read_bytes() == (folder / "expected").read_bytes()
    assert f"Wrote {summary.written} packets" in said


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("in.pcap -o in.pcap --technique a", "one of the inputs"),
        ("in.pcap -o out.pcap", "--technique"),
        ("in.pcap -o out.pcap --technique z", "a to q"),
        ("in.pcap -o out.pcap --loss 25", "loss must be from 0 to 0.9"),
        ("in.pcap -o out.pcap --delay nan", "delay must be"),
        ("in.pcap -o out.pcap --delay 1 --host 10.0.0.0/8", "no TCP connection"),
        ("notes.txt -o out.pcap --technique a", "not a pcap"),
    ],
)
def test_refusals_write_nothing(words, cause, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match=cause):
        app(["obfuscate", *words.split()])
    assert {path.name for path in folder.iterdir()} == {"in.pcap", "notes.txt"}
    assert (folder / "in.pcap").read_bytes() == RECORDED
