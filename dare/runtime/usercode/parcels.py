"""Packs users' code for another process, as it is in memory and not as it is on disk."""

import contextlib
import functools
import io
import pickle
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

_registry = threading.RLock()
_last_seen = types.SimpleNamespace(loaded={}, own={})


@functools.cache
def in_a_library(path: str) -> bool:
    """Whether a file or a folder belongs to an installed package."""
    if {"site-packages", "dist-packages"} & set(Path(path).parts):
        return True
    return any(_holds_packages(folder) for folder in Path(path).parents if str(folder) in sys.path)


@functools.cache
def _holds_packages(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def is_own(module_name: str | None) -> bool:
    """Whether the user wrote this module, and may edit it. Notebooks and scripts count."""
    return _is_own(module_name or "", sys.modules.get(module_name or ""))


def _is_own(name: str, module: Any) -> bool:
    package = name.partition(".")[0]
    if package == "dare" or package in sys.stdlib_module_names:
        return False
    if module is None or package == "__main__":
        return True
    path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if path is None:
        # A folder of modules without `__init__.py` has no file, and nor has part of an extension.
        path = next(iter(getattr(module, "__dict__", {}).get("__path__", ())), None)
        return path is not None and not in_a_library(path)
    return path.endswith(".py") and not in_a_library(path)


def _own_modules() -> dict[str, types.ModuleType]:
    # Another thread may be importing. A copy is made in one step, but a list of the items is not.
    loaded = sys.modules.copy()
    # Going through thousands of modules takes as long as a small fit, so it waits for a change.
    if loaded != _last_seen.loaded:
        _last_seen.own = {
            name: module
            for name, module in loaded.items()
            if isinstance(module, types.ModuleType)
            and name == vars(module).get("__name__") != "__main__"
            and _is_own(name, module)
        }
        # This comes last, so that another thread never takes the old answer for the new one.
        _last_seen.loaded = loaded
    return _last_seen.own


@contextlib.contextmanager
def by_value() -> Iterator[None]:
    """Makes cloudpickle copy what the user's modules define, where it would only name it."""
    with _registry:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [module for name, module in _own_modules().items() if name not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickle would only name a cached function, and the other process may lack that name.
        if isinstance(value, functools._lru_cache_wrapper) and is_own(value.__module__):
            return functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


def pack(value: Any, modules: Iterable[str] = ()) -> bytes:
    """`value` as bytes. `modules` are the user's that its functions import when they are called."""
    loaded = {name: sys.modules[name] for name in modules if name in sys.modules}
    try:
        with by_value(), io.BytesIO() as file:
            _Packer(file).dump((value, loaded))
            contents = file.getvalue()
    except Exception:
        # A module that holds a lock or an open file cannot be copied, but it can be imported.
        # The other process may then find another version on disk, so its results are checked.
        contents = cloudpickle.dumps((value, {}))
    return pickle.dumps((list(_own_modules()), contents))


def unpack(parcel: bytes) -> Any:
    """The value that `pack` was given. This process forgets its copies of the user's modules."""
    names, contents = pickle.loads(parcel)
    for name in names:
        sys.modules.pop(name, None)
    value, modules = pickle.loads(contents)
    sys.modules.update(modules)
    return value
