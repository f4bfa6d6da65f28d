"""The resolved experiment as `run.json` holds it, and the rule for extending a stored one."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import platform
from pathlib import Path

import jax
import numpy as np

import dare
from dare.core.checks import InputError
from dare.runtime import devices
from dare.runtime.usercode.survey import source_digest
from dare.sweeps.identity import describe, differences
from dare.sweeps.plan import Experiment
from dare.sweeps.store import Machine, Settings

PACKAGES = "jax", "jaxlib", "optax", "equinox", "numpy", "scipy", "pandas", "scikit-learn"
ROUNDING = "jax", "jaxlib", "optax", "numpy", "scipy"
"""The packages whose versions decide how a result is rounded."""


def release() -> str:
    """The version of dare, with a hash that tells apart the commits of one version."""
    return f"{dare.__version__}+{source_digest()}"


def machine() -> Machine:
    """Where fits are computed, and with what. Machines with one `arithmetic` round alike."""
    versions = {"dare": dare.__version__, "python": platform.python_version(), **_versions()}
    instructions = np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found")
    rounding = [versions[name] for name in ROUNDING], devices.current().device_kind
    arithmetic = repr((platform.system(), platform.machine(), _processor(), instructions, rounding))
    return {
        "device": devices.describe(),
        "platform": platform.platform(),
        "versions": versions,
        "arithmetic": hashlib.sha256(arithmetic.encode()).hexdigest()[:16],
    }


@functools.cache
def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in PACKAGES}


@functools.cache
def _processor() -> str:
    """Its model, by which compilers and BLAS choose their code."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    lines = path.read_text().partition("\n\n")[0].splitlines()
    return str([line for line in lines if line.startswith(("model", "cpu family", "CPU part"))])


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
        "jax": devices.numerics(),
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
    at once. Any other difference in the settings is another experiment, and is refused.
    """
    new = settings_of(experiment)
    if stored is None:
        return new, experiment
    known = stored["estimators"]
    renamed = {}
    for name, description in new["estimators"].items():
        unclaimed = [] if name in known else [old for old in known if old not in new["estimators"]]
        same = [old for old in unclaimed if _same_recipe(known[old], description)]
        renamed[same[0] if same and same[0] not in renamed else name] = name
    new["estimators"] = {name: new["estimators"][old] for name, old in renamed.items()}
    if lines := _conflicts(stored, new):
        raise InputError(
            f"{folder} holds a different experiment:\n  " + "\n  ".join(lines) + "\n"
            "Give another folder. To add a changed estimator to this run, give it a new name."
        )
    merged = stored | {"dare": new["dare"], "jax": new["jax"]}
    merged |= {part: stored[part] | new[part] for part in ("problems", "estimators")}
    merged["sizes"] = sorted({*stored["sizes"], *new["sizes"]})
    merged["replicates"] = max(stored["replicates"], new["replicates"])
    estimators = {name: experiment.estimators[old] for name, old in renamed.items()}
    return merged, dataclasses.replace(experiment, estimators=estimators)


def _same_recipe(old: Settings, new: Settings) -> bool:
    """Whether a stored estimator under another name is this one. Only settings can show that."""
    plain = not any(isinstance(value, dict) for value in new.values())
    return old == new or (plain and old["class"] == new["class"] and not any(differences(old, new)))


def _conflicts(stored: Settings, new: Settings) -> list[str]:
    pairs = [(stored[key], new[key], key) for key in ("seed", "x64")]
    pairs.append((stored.get("jax", {}), new["jax"], ""))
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
