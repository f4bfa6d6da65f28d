"""Tells when a large constant in x or y would leave float32 too few digits for the rest."""

from typing import Any

import numpy as np

FAR = 100.0
"""A mean this many standard deviations from zero costs two of float32's seven digits."""


def large_offset(values: Any) -> Any:
    """The mean along the last axis where it dwarfs the spread, and zero elsewhere."""
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.mean(values, axis=-1, dtype=np.float64)
        spread = np.std(values, axis=-1, dtype=np.float64)
        return np.where(np.abs(mean) > FAR * spread, mean, 0.0)


def rounding_step(values: np.ndarray) -> float:
    """The gap between neighbouring float32 numbers at a large offset of `values`, or zero."""
    if values.dtype != np.float32:
        return 0.0
    offset = large_offset(values.ravel())
    return float(np.spacing(np.float32(abs(offset)))) if offset else 0.0
