"""The quick sort and search for repeats, against Polars's own."""

import numpy as np
import polars as pl
import pytest

from stoutflow.flows.sorting import is_repeated, sort_by_keys


@pytest.mark.parametrize("rows", [0, 1, 5000])
@pytest.mark.parametrize("keys", ["hash", "near", "time", "signed", "port", "hash time port"])
def test_they_agree_with_polars(rows, keys):
    rng = np.random.default_rng(rows)
    frame = pl.DataFrame(
        {
            "hash": rng.choice(rng.integers(2**64, size=50, dtype=np.uint64), rows),
            # These differ only in the low bits, which the first pass gives to the row number.
            "near": rng.choice(np.array([0, 2**63], np.uint64), rows)
            + np.uint64(rows)
            - np.arange(rows, dtype=np.uint64),
            "time": rng.choice([-1.5, -0.0, 0.0, 1.7e9, 1.7e9 + 1e-6, np.inf], rows),
            "signed": rng.integers(-5, 5, rows),
            "port": pl.Series(rng.integers(4, size=rows)).replace(3, None),
        }
    ).with_row_index()
    assert sort_by_keys(frame, *keys.split()).equals(frame.sort(keys.split(), maintain_order=True))
    column = frame[keys.split()[0]]
    assert is_repeated(column).to_list() == column.is_duplicated().to_list()
