import os
import subprocess
import sys

import polars as pl
from packets import build_pcap, build_pcapng, build_tcp_session

from stoutflow.execution.flows import open_flows
from stoutflow.read.options import ReadOptions

TWO_SMALL_KERNELS = """
import numpy as np
from stoutflow.meter.table import FLOW, index_flows
for dtype in (np.int32, np.int64):
    index_flows(np.zeros(1, FLOW), np.zeros(2, dtype))
"""


def capture_stderr(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stderr


def test_compilation_notice_is_printed_once(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert capture_stderr(sys.executable, "-c", TWO_SMALL_KERNELS, env=env).count("Compiling") == 1


def test_cached_kernels_load_without_compilation_or_scipy(tmp_path):
    files, output = [tmp_path / "a", tmp_path / "b"], tmp_path / "flows.parquet"
    files[0].write_bytes(build_pcap(build_tcp_session()))
    files[1].write_bytes(build_pcapng(build_tcp_session(9)))
    with open_flows(files, ReadOptions()) as store:
        flows = store.collect()
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    text = capture_stderr(sys.executable, "-m", "stoutflow", "flows", *files, "-o", output, env=env)
    assert "Compiling" not in text
    assert "scipy.linalg.lapack" not in text
    assert "numba.np.linalg" not in text  # one of the compiler's registries
    assert pl.read_parquet(output).equals(flows)
