"""The resolved experiment as `run.json` holds it, and the rule for extending a stored one."""

import dataclasses
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import jax

import dare
from dare import devices
from dare.checks import InputError
from dare.sweeps.identity import describe, differences
from dare.sweeps.plan import Experiment
from dare.sweeps.store import Settings

PACKAGES = "jax", "jaxlib", "optax", "equinox", "numpy", "scipy", "pandas"


def machine(client: Any) -> dict[str, Any]:
    """Where fits are computed, and with what."""
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    return {
        "device": devices.describe() if client is None else "a Dask cluster",
        "platform": platform.platform(),
        "versions": {"dare": dare.__version__, "python": platform.python_version(), **versions},
    }


def settings_of(experiment: Experiment) -> Settings:
    """Everything that decides the rows, and all that a report needs besides them."""
    problems = {
        name: {
            "settings": describe(problem),
            "theory": problem.theory,
            "ambient_theory": problem.ambient_theory,
        }
        for name, problem in experiment.problems.items()
    }
    return {
        "dare": dare.__version__,
        "seed": experiment.seed,
        "x64": bool(jax.enable_x64.value),
        "sizes": list(experiment.sizes),
        "replicates": experiment.replicates,
        "problems": problems,
        "estimators": {name: describe(each) for name, each in experiment.estimators.items()},
    }


def merge(
    stored: Settings | None, experiment: Experiment, folder: Path
) -> tuple[Settings, Experiment]:
    """The settings of both together, and the experiment under the names already stored.

    Sizes, replicates and estimators may be added or left out, and so may problems, but not both
    at once. Any other difference is another experiment, and is refused.
    """
    new = settings_of(experiment)
    if stored is None:
        return new, experiment
    known = stored["estimators"]
    renamed = {}
    for name, description in new["estimators"].items():
        same = [old for old in known if known[old] == description and old not in new["estimators"]]
        renamed[same[0] if same and same[0] not in renamed else name] = name
    new["estimators"] = {name: new["estimators"][old] for name, old in renamed.items()}
    if lines := _conflicts(stored, new):
        raise InputError(
            f"{folder} holds a different experiment:\n  " + "\n  ".join(lines) + "\n"
            "Give another folder. To add a changed estimator to this run, give it a new name."
        )
    merged = stored | {part: stored[part] | new[part] for part in ("problems", "estimators")}
    merged["sizes"] = sorted({*stored["sizes"], *new["sizes"]})
    merged["replicates"] = max(stored["replicates"], new["replicates"])
    estimators = {name: experiment.estimators[old] for name, old in renamed.items()}
    return merged, dataclasses.replace(experiment, estimators=estimators)


def _conflicts(stored: Settings, new: Settings) -> list[str]:
    pairs = [(stored[key], new[key], key) for key in ("dare", "seed", "x64")]
    for part in "problems", "estimators":
        shared = [name for name in new[part] if name in stored[part]]
        pairs += [(stored[part][name], new[part][name], name) for name in shared]
    dropped, added = (
        [(name, a["problems"][name]) for name in a["problems"] if name not in b["problems"]]
        for a, b in ((stored, new), (new, stored))
    )
    if dropped and added:
        pairs.append((dropped[0][0], added[0][0], "problem"))
        pairs.append((dropped[0][1]["settings"], added[0][1]["settings"], "problem"))
    return [line for pair in pairs for line in differences(*pair)]
