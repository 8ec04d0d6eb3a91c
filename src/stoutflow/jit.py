"""Numba's `njit` with cache invalidation across modules, and a notice on the first compilation.

Numba falls back to the user's cache directory if the installation is read-only.
"""

import hashlib
import re
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching, event
from numba.core.runtime.nrt import rtsys

# Much faster than `ast.parse`. A false match only adds a file to the fingerprint.
_IMPORT = re.compile(r"^[ \t]*(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


def njit[Function: Callable[..., Any]](
    *, fast_load: bool = False, **options: Any
) -> Callable[[Function], Function]:
    """`fast_load` is for cached functions that use only numbers, tuples and arrays."""

    def decorate(function: Function) -> Function:
        if options.get("cache"):
            # Numba checks only the function's own file, so it would run stale code after an
            # imported module changed. The cache file is named after `__qualname__`.
            function.__qualname__ += f"_{_compute_fingerprint(function.__module__)}"
        try:
            dispatcher: Any = numba.njit(**options)(function)
        except RuntimeError:  # no cache directory is writable
            _NOTICE.hint = "set NUMBA_CACHE_DIR to a writable directory to keep the result"
            options["cache"] = False
            return cast(Function, numba.njit(**options)(function))
        if fast_load and options.get("cache"):
            dispatcher._cache = _FastLoadCache(function)  # type: ignore[no-untyped-call]
        return cast(Function, dispatcher)

    return decorate


class _FastLoadCache(caching.FunctionCache):
    """Loads machine code without importing the compiler's registries, which takes 0.1 s."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)  # type: ignore[no-untyped-call]


@cache
def _compute_fingerprint(module: str) -> str:
    """Hash the source of `module` and of its transitive imports from the same package."""
    modules, digest = [module], hashlib.sha256()
    for name in modules:
        source, imports = _read_module(name)
        digest.update(source)
        modules += sorted(imports.difference(modules))
    return digest.hexdigest()[:16]


@cache
def _read_module(name: str) -> tuple[bytes, set[str]]:
    """Return a module's source and its imports from the same package; both empty if no module."""
    root, *parts = name.split(".")
    path = Path(sys.modules[root].__path__[0], *parts)
    candidates = {path / "__init__.py": name, path.with_suffix(".py"): name.rpartition(".")[0]}
    for file, package in candidates.items():
        if file.is_file():
            source, imports = file.read_bytes(), set[str]()
            for origin, names in _IMPORT.findall(source.decode()):
                prefix = f"{resolve_name(origin, package)}." if origin else ""
                imports.update([prefix[:-1]], (prefix + n for n in re.findall(r"\w[\w.]*", names)))
            return source, {module for module in imports if module.partition(".")[0] == root}
    return b"", set()


class _CompilationNotice(event.Listener):
    """Prints one message when the first of this package's functions misses the cache."""

    is_printed = False
    hint = "later runs reuse the result"

    def on_start(self, event: Any) -> None:
        module = event.data["dispatcher"].py_func.__module__ or ""
        if not self.is_printed and module.startswith("stoutflow."):
            self.is_printed = True
            print(f"Compiling for this machine, for a few seconds; {self.hint}.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass


_NOTICE = _CompilationNotice()
event.register("numba:compile", _NOTICE)
