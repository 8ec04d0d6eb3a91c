"""What version 0.1.0 gave to other programs is still there, with the same types.

stored/ holds what that release wrote for the synthetic log of `watching.py`, and in
interface.json the options of its commands, the parameters of its documented calls, and its names.
"""

import inspect
import json
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer
from command import stoutflow
from watching import HEADER, LINES, events

from stoutflow.cli import app

STORED = Path(__file__).with_name("stored")
INTERFACE = json.loads((STORED / "interface.json").read_text())
DOCUMENTED = {
    "": "InputError audit_model compare_recipes flow_features load_model read_flows read_table"
    " reproduce scan score show train",
    ".audit.search": "examine",
    ".evade.packets": "obfuscate_capture",
    ".evade.techniques": "TECHNIQUES",
    ".evade.threat": "DEFAULT_BUDGET",
    ".features.asnm": "FEATURES connections",
    ".flows.ledger": "Ledger",
    ".learn.catalogue": "CATALOGUE",
    ".learn.estimators": "PCCStack",
    ".learn.metrics": "against_normal class_pr_auc evaluate pr_auc",
    ".learn.portable.encoding": "Encoding",
    ".learn.portable.exporters": "export",
    ".learn.selection": "best_heterogeneous best_homogeneous rank",
    ".run.collector": "Collector",
}


def list_fields(value, path=""):
    """Return each path in a JSON value, with its type."""
    if isinstance(value, dict):
        return {
            field for key, item in value.items() for field in list_fields(item, f"{path}.{key}")
        }
    if isinstance(value, list) and value:
        return {field for item in value for field in list_fields(item, f"{path}[]")}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def list_missing_fields(released, current):
    """A null or an empty list may gain a value."""
    current_fields = list_fields(current)
    return [
        (path, kind)
        for path, kind in list_fields(released) - current_fields
        if kind not in ("NoneType", "list")
        or not any(p.startswith(path) for p, _ in current_fields)
    ]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    (directory / "log.csv").write_text(HEADER + "".join(LINES))
    stoutflow("scan", "log.csv", "--json", "scan.json", "--alerts", "alerts.json", cwd=directory)
    stoutflow("show", "log.csv", "--port", 4444, "--top", 2, "--json", "show.json", cwd=directory)
    return directory


@pytest.mark.parametrize("name", ["scan.json", "show.json"])
def test_json_keeps_its_fields(outputs, name):
    released, current = (
        json.loads((directory / name).read_text()) for directory in (STORED, outputs)
    )
    assert list_missing_fields(released, current) == []


def test_alerts_keep_their_fields_signatures_and_flows(outputs):
    released, current = (events(directory / "alerts.json") for directory in (STORED, outputs))
    assert list_missing_fields(released, current) == []
    stable_keys = ("src_ip", "dest_ip", "dest_port", "proto", "community_id", "alert")
    assert sorted(str([event[key] for key in stable_keys]) for event in current) == sorted(
        str([event[key] for key in stable_keys]) for event in released
    )


@pytest.mark.parametrize(("module", "names"), DOCUMENTED.items())
def test_documented_imports_stay(module, names):
    imported = import_module(f"stoutflow{module}")
    assert [name for name in names.split() if not hasattr(imported, name)] == []


@pytest.mark.parametrize(("command", "options"), INTERFACE["options"].items(), ids=lambda t: t[:9])
def test_commands_keep_their_options(command, options):
    root = typer.main.get_command(app)
    parameters = (root.commands[command] if command else root).params
    assert set(options.split()) <= {o for p in parameters for o in (*p.opts, *p.secondary_opts)}


@pytest.mark.parametrize("name", INTERFACE["calls"])
def test_documented_calls_keep_their_parameters(name):
    released, signature = INTERFACE["calls"][name], inspect.signature(resolve_name(name))
    positional, keywords = released["positional"].split(), released["keywords"].split()
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **dict.fromkeys(keywords))
    required = [p for p in signature.parameters.values() if p.default is p.empty]
    assert (
        sum(p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in required)
        <= released["required"]
    )


@pytest.mark.parametrize("table", INTERFACE["names"])
def test_recipes_techniques_and_papers_keep_their_names(table):
    assert set(INTERFACE["names"][table].split()) <= set(resolve_name(table))
