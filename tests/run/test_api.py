import re
from pathlib import Path

import polars as pl
from outbreak import infected_office, office_model

import stoutflow
from stoutflow.features.flow.registry import FEATURES


def test_the_researchers_page_lists_every_public_function():
    page = (Path(__file__).parents[2] / "docs/researcher.md").read_text(encoding="utf-8")
    listed = re.findall(r"(?m)^\| `(\w+)\(", page)
    assert sorted([*listed, "InputError", "InputWarning"]) == dir(stoutflow)
    assert [getattr(stoutflow, name).__name__ for name in listed] == listed


def test_score_respects_since_and_until():
    flows = stoutflow.read_flows(infected_office())
    since, until = flows["start"].gather([flows.height // 4, flows.height // 2])
    scores = stoutflow.score(office_model(), flows, since=since, until=until)
    end = pl.col("start") + pl.duration(microseconds=pl.col("duration") * 1e6)
    expected = flows.filter(end >= since, pl.col("start") < until)
    assert scores["start"].equals(expected["start"])


def test_the_researchers_page_defines_every_feature():
    page = (Path(__file__).parents[2] / "docs/researcher.md").read_text(encoding="utf-8")
    terms = re.findall(r"(?m)^\| (`.*?) \|", page.partition("\n## Features")[2])
    assert sorted(re.findall(r"\w+", " ".join(terms))) == sorted(FEATURES)
