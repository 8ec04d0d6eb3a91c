"""Compilation options and primitives for the per-packet loops."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import carray, types  # type: ignore[attr-defined]

from stoutflow.jit import njit

# Numba's `int` keeps a value's width and sign, so a byte would overflow or turn a sum into a float.
# Wrapping a constant argument also prevents a specialization of the callee for that literal.
int64 = cast(Callable[[Any], int], np.int64)

_OPTIONS = {"boundscheck": True, "no_cfunc_wrapper": True}
_INLINE_OPTIONS = {**_OPTIONS, "forceinline": True, "no_cpython_wrapper": True}

# An entry point that Python calls.
kernel = njit(cache=True, fast_load=True, nogil=True, **_OPTIONS)
# A function that only compiled code may call. It is cached as part of its callers.
inlined = njit(**_INLINE_OPTIONS)


@njit(locals={"address": types.voidptr}, **_INLINE_OPTIONS)
def view_memory(array: np.ndarray, offset: int, length: int, dtype: np.dtype) -> Any:
    """View `length` items of `dtype` from byte `offset` of `array`, with one bounds check."""
    address: Any = int64(array.ctypes.data) + offset
    view = carray(address, length, dtype)
    if not array.flags.c_contiguous or offset < 0 or offset + view.nbytes > array.nbytes:
        raise IndexError("view is out of bounds")
    return view


@inlined
def borrow_array[Array: np.ndarray](array: Array) -> Array:
    """Return a view of a kernel's argument without a reference count. It must not outlive `array`.

    Otherwise each inlined call updates the count, which costs more than reading a header.
    """
    view: Array = view_memory(array, int64(0), len(array), array.dtype)
    return view


@inlined
def mix_hash(state: int, word: int) -> int:
    """Apply one round of a 64-bit hash."""
    product = (state ^ word) * 0x2545F4914F6CDD1D
    return product ^ (product >> 32 & 0xFFFFFFFF)
