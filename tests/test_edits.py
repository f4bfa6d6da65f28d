"""No edit returns a stale row, and no unchanged experiment is refused.

The truth for an edit is what a fresh process computes with no stored run.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.slow
EDITS = tomllib.loads((Path(__file__).parent / "edits.toml").read_text(encoding="utf-8"))
PRELUDE = """
import functools, importlib, json, os, sys
from pathlib import Path
import equinox as eqx, jax, jax.numpy as jnp, numpy as np, optax, pandas as pd
from sklearn.linear_model import Ridge
import dare

sys.path.insert(0, os.getcwd())
sys.dont_write_bytecode = True

class Fixed:
    def __init__(self, g): self.g = g
    def fit(self, x, y): self.level = y.mean()
    def predict(self, x): return self.level + self.g(x)

def small_network(optimizer):
    return dare.MLP(width=16, depth=1, steps=5, validation=0, plain=True, optimizer=optimizer)

def module(name, text):
    path = Path("shapes/__init__.py" if name == "shapes" else name.replace(".", "/") + ".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    importlib.invalidate_caches()
    return importlib.reload(importlib.import_module(name))

def record(name, stage, out):
    problem = dare.Holder(1, 1) if f is None else dare.Regression(f)
    try:
        table = dare.sweep(problem, estimator, [64, 128], 4, out=out, progress=False).table
        outcome = list(table["risk"]) if set(table["status"]) == {"ok"} else list(table["reason"])
    except dare.InputError as error:
        outcome = "refused" if "different experiment" in str(error) else str(error)
    with open("outcomes.jsonl", "a") as file:
        print(json.dumps([name, stage, outcome]), file=file)
"""


def edit(name, knob):
    return EDITS[name]["cell"].replace("KNOB", str(knob))


def define(name, knob):
    return ["f, estimator = None, 'knn'", edit(name, knob), EDITS[name].get("rest", "")]


def sweep(name, stage, *, stored=True):
    return f"record({name!r}, {stage!r}, {name if stored else None!r})"


def outcomes(folder):
    lines = map(json.loads, (folder / "outcomes.jsonl").read_text().splitlines())
    return {(name, stage): outcome for name, stage, outcome in lines}


def run_script(folder, stage, knob, *, stored=True, heading=""):
    cells = [cell for n in EDITS for cell in (*define(n, knob), sweep(n, stage, stored=stored))]
    (folder / "script.py").write_text("\n".join([heading, PRELUDE, *cells]), encoding="utf-8")
    subprocess.run([sys.executable, "script.py"], cwd=folder, check=True, timeout=400)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    run_script(folder, "first", 1)
    run_script(folder, "unchanged", 1, heading="# A comment moves every line down.\n")
    run_script(folder, "edited", 2)
    run_script(folder, "truth", 2, stored=False)
    return outcomes(folder)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("notebook"), [PRELUDE]
    for name in EDITS:
        cells += [*define(name, 1), sweep(name, "first"), sweep(name, "same cell")]
        cells += [*define(name, 1), sweep(name, "unchanged")]
        cells += [edit(name, 2), sweep(name, "edited"), sweep(name, "afresh", stored=False)]
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(book, timeout=100, resources={"metadata": {"path": folder}}).execute()
    return outcomes(folder)


@pytest.mark.parametrize("name", EDITS)
def test_in_scripts(scripts, name):
    assert all(isinstance(risk, float) for risk in scripts[name, "first"])
    assert scripts[name, "unchanged"] == scripts[name, "first"] != scripts[name, "truth"]
    assert scripts[name, "edited"] == "refused"


@pytest.mark.parametrize("name", EDITS)
def test_in_a_notebook(scripts, notebook, name):
    for stage in "first", "same cell", "unchanged":
        assert notebook[name, stage] == scripts[name, "first"]
    assert notebook[name, "edited"] == "refused"
    assert notebook[name, "afresh"] == scripts[name, "truth"]
