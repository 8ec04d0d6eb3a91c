"""Numba's cache, on a small package that is upgraded between runs."""

import ast
import os
import subprocess
import sys

HELPER = """
from stoutflow.jit import njit
from sample.limits import LIMIT

@njit()
def limit():
    return LIMIT + 0
"""
KERNEL = """
from stoutflow.jit import njit
{}

@njit(cache=True)
def kernel():
    return {}()
"""
# Each imports the helper in a different way.
KERNELS = {
    "a": KERNEL.format("from sample.helper import limit", "limit"),
    "b": KERNEL.format("from . import helper", "helper.limit"),
    "d": KERNEL.format("from sample import (\n    helper,\n)", "helper.limit"),
    "c": KERNEL.format("import sample.helper", "sample.helper.limit"),
}
SCRIPT = """
import sys
sys.modules["scipy"] = None  # only slows the start
from sample import a, b, c, d
print({(module.kernel(), bool(module.kernel.stats.cache_hits)) for module in (a, b, c, d)})
"""


def install_package(directory):
    (package := directory / "sample").mkdir()
    sources = {"__init__": "", "limits": "LIMIT = 1", "helper": HELPER, **KERNELS}
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    return package


def run_kernels(directory, **variables):
    """Return the common result of the kernels, and whether they were loaded from the cache."""
    env = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    command = [sys.executable, "-B", "-c", SCRIPT]
    (outcome,) = ast.literal_eval(
        subprocess.check_output(command, cwd=directory, env=env, text=True)
    )
    return outcome


def test_cache_is_invalidated_by_transitive_imports(tmp_path):
    package = install_package(tmp_path)
    assert [run_kernels(tmp_path), run_kernels(tmp_path)] == [(1, False), (1, True)]
    (package / "limits.py").write_text("LIMIT = 2")  # two imports away
    assert run_kernels(tmp_path) == (2, False)
    (package / "helper.py").write_text(HELPER.replace("+ 0", "+ 5"))
    assert run_kernels(tmp_path) == (7, False)


def test_read_only_install_uses_user_cache_or_none(tmp_path):
    # A file at the directory's path blocks root too, unlike permissions.
    (blocked := install_package(tmp_path) / "__pycache__").touch()
    assert run_kernels(tmp_path, XDG_CACHE_HOME=str(blocked)) == (1, False)
    runs = [run_kernels(tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in range(2)]
    assert runs == [(1, False), (1, True)]
