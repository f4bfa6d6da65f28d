"""Does this estimator reach the rate that the theory promises, and if not, why not?

Names are imported on first use, so that `dare --help` and `dare fit` do not wait for JAX.
"""

import ast
import importlib
from pathlib import Path

__version__ = "0.3.0"

_HOMES = {
    alias.name: node.module
    for node in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'dare' has no attribute {name!r}")
    module = importlib.import_module(f"dare.{_HOMES[name] or name}")
    return getattr(module, name) if _HOMES[name] else module


def __dir__() -> list[str]:
    return __all__
