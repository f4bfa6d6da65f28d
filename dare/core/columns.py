"""The names in a table of risks that belong to the sweep itself."""

RESERVED = (
    *("problem", "estimator", "n", "replicate"),
    *("risk", "status", "reason", "reference", "floor", "data", "retries"),
)
"""The columns that a sweep fills. Neither a metric nor an estimator may overwrite them."""
LEADING = ["estimator", "n", "replicate", "risk", "status", "reason", "problem"]
"""The columns that every sweep's table begins with."""
