"""Users' targets and estimators, as they are written in notebooks."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import textwrap
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.tree import DecisionTreeRegressor

import dare
from dare.runtime.usercode.survey import survey
from dare.sweeps.identity import describe

LINE = dare.Holder(1, 1)
SETTINGS = {"terms": 2}


def risks(problem, estimator, sizes=(64, 128), replicates=4):
    table = dare.sweep(problem, estimator, sizes, replicates).table
    assert set(table["status"]) == {"ok"}, table["reason"].iloc[0]
    return list(table["risk"])


def test_an_edit_to_what_a_pair_reads_takes_effect(monkeypatch):
    def waves(x):
        return jnp.cos(jnp.pi * x * jnp.arange(SETTINGS["terms"])[None])

    def train(key, x, y):
        return jnp.linalg.lstsq(waves(x), y)[0]

    pair = dare.JaxPair(train, lambda weights, x: waves(x) @ weights)
    problem = dare.Regression(lambda x: jnp.sin(9 * x[:, 0]))
    assert np.mean(risks(problem, pair, [1024])) > 0.3
    monkeypatch.setitem(SETTINGS, "terms", 8)
    # Eight terms fit this wave, which leaves the variance 8σ²/n.
    assert np.mean(risks(problem, pair, [1024])) == pytest.approx(8 / 1024, rel=0.6)


def test_an_unchanged_pair_compiles_once(compilations):
    pair = dare.JaxPair(lambda key, x, y: y.mean(), lambda level, x: level + 0 * x[:, 0])
    risks(LINE, pair)
    compilations.clear()
    risks(LINE, pair)
    assert not compilations


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pair", "optimiser"])
def test_compiled_functions_are_freed(kind):
    x = np.random.default_rng(0).random((2, 16, 1))

    def run():
        held = np.ones(1)
        if kind == "pair":
            estimator = dare.JaxPair(lambda key, x, y: y.mean(), lambda c, x: c + held * x[:, 0])
        else:
            optimizer = optax.sgd(lambda step: 0.01 * held[0])
            estimator = dare.MLP(width=4, depth=1, steps=5, validation=0, optimizer=optimizer)
        risks(LINE, estimator, [64], 1)
        dare.fit_many(estimator, jax.random.key(0), x, x[..., 0])(x)
        return weakref.ref(held)

    reference = run()
    gc.collect()
    assert reference() is None


def test_a_target_may_seed_numpy():
    def ramps(generator, x):
        return sum(
            generator.randn() * np.maximum(x[:, 0] - generator.rand(), 0) for _ in range(200)
        )

    def seeded(x):
        np.random.seed(0)
        return ramps(np.random, x)

    pure = dare.Regression(lambda x: ramps(np.random.RandomState(0), x))
    assert risks(dare.Regression(seeded), "sieve", replicates=8) == risks(
        pure, "sieve", replicates=8
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:, 0] + np.random.randn(len(x)),
        lambda x: x[:, 0] + 1e-3 * np.random.default_rng().random(len(x)),
        lambda x: x[:, 0] + jax.random.normal(jax.random.key(0), (len(x),)),
        lambda x: x[:, 0] / x[:, 0].std(),
        lambda x: x[:, 0] / x[:, 0].max(),
        lambda x: np.sort(x[:, 0]),
        lambda x: x[:, 0] * random.random(),
    ],
)
def test_what_is_no_function_of_its_rows_is_refused(f):
    with pytest.raises(dare.InputError, match="not a function of x"):
        risks(dare.Regression(f), "sieve")


def test_a_target_may_be_written_in_numpy_or_jax_and_return_a_column():
    def in_numpy(x):
        x[x[:, 0] > 0.5] = 0
        return x

    def in_jax(x):
        return x.at[:, 0].multiply(x[:, 0] <= 0.5)[:, 0]

    assert risks(dare.Regression(in_numpy), "knn") == risks(dare.Regression(in_jax), "knn")


@pytest.mark.parametrize("library", [np, jnp])
def test_a_constant_added_to_the_target_changes_no_risk(library):
    def at(level):
        f = lambda x: level + library.abs(library.sin(9 * x[:, 0]))  # noqa: E731
        return risks(dare.Regression(f, noise=0.01), "sieve", [256, 4096])

    assert at(1e6) == pytest.approx(at(0), rel=1e-3)


class Bagged:
    def fit(self, x, y):
        self.level = np.random.choice(y, 10).mean() + random.random()

    def predict(self, x):
        return np.full(len(x), self.level)


@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(
            DecisionTreeRegressor(), {"min_samples_leaf": [3, 8, 20]}, cv=KFold(3, shuffle=True)
        ),
        GridSearchCV(Pipeline([("last", Ridge())]), {"last": [ExtraTreesRegressor(2)]}, cv=2),
        pytest.param(
            GridSearchCV(
                Pipeline([("last", Ridge())]), {"last": [ExtraTreesRegressor(2)]}, cv=2, n_jobs=2
            ),
            marks=pytest.mark.slow,
        ),
        Bagged(),
    ],
    ids=[
        "shuffled folds",
        "estimator in a grid",
        "the same in other processes",
        "global generators",
    ],
)
def test_the_seed_decides_a_random_estimator(estimator):
    np.random.seed(1)
    first = risks(LINE, estimator)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert risks(LINE, estimator) == first


def test_an_estimator_whose_settings_cannot_be_read_is_described_by_its_class(tmp_path):
    import skada

    pipeline = skada.make_da_pipeline(skada.SelectSourceTarget(skada.CORALAdapter()), Ridge())
    assert json.dumps(describe(pipeline))
    assert "We ran" in dare.adapt("translation", pipeline, [64, 128], 1, out=tmp_path).methods()


def test_the_hash_ignores_comments_and_sees_values():
    def digest(source):
        namespace = {"__name__": "notebook"}
        exec(source, namespace)
        return survey(namespace["f"]).digest

    plain = digest("K = 1\ndef f(x): return x[K]")
    assert plain == digest("# Why.\n\nK = 1\ndef f(x):\n    return x[K]  # How.")
    assert plain != digest("K = 2\ndef f(x): return x[K]")


def script(text, folder, *, one_core=False):
    """Starts a script. It is pinned before JAX counts the cores."""
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\n" * one_core
    imports = "import dare, jax, jax.numpy as jnp, numpy as np, os, time\n"
    (folder / "script.py").write_text(pin + imports + textwrap.dedent(text))
    line = [sys.executable, "script.py"]
    return subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output = process.communicate(timeout=200)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


@pytest.mark.slow
def test_the_hash_is_the_same_in_every_process(tmp_path):
    """Otherwise the shards of one job array would refuse each other."""
    text = """
        from dare.runtime.usercode.survey import survey
        PAIRS, WEIGHTS = {(letter, 1) for letter in "abcdefgh"}, jnp.ones(3)
        class Mine:
            def fit(self, x, y): return PAIRS, WEIGHTS, x in {"a", "b", "c", "d"}
        print(survey(Mine()).digest)
    """
    assert output_of(script(text, tmp_path)) == output_of(script(text, tmp_path))


needs_cores = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="it compares one core with several",
)


@pytest.mark.slow
@needs_cores
def test_batched_linear_algebra_ends_with_the_same_rows_on_any_number_of_cores(tmp_path):
    text = """
        def solved(x):
            matrices = 2 * jnp.eye(32)[None] + x[:, 0, None, None] * jnp.ones((1, 32, 32)) / 32
            return jnp.linalg.solve(matrices, jnp.ones((len(x), 32, 1)))[:, 0, 0]

        class Solving:
            def fit(self, x, y): self.level = float(solved(x).mean())
            def predict(self, x): return self.level * solved(x)

        def kernel(a, b): return jnp.exp(-jnp.abs(a - b.T))
        def train(key, x, y):
            return x, jnp.linalg.solve(kernel(x, x) + jnp.eye(len(y)), y - solved(x))
        pair = dare.JaxPair(train, lambda fit, x: kernel(x, fit[0]) @ fit[1] + solved(x))

        result = dare.sweep(dare.Regression(solved), ["sieve", Solving(), pair], [256, 1024], 8)
        assert set(result.table["status"]) == {"ok"}
        print(list(result.table["risk"]))
    """
    assert output_of(script(text, tmp_path)) == output_of(script(text, tmp_path, one_core=True))


@pytest.mark.slow
@needs_cores
def test_a_pure_python_estimator_gets_more_processes_and_the_same_rows(tmp_path):
    text = """
        class Slow:
            def fit(self, x, y):
                time.sleep(0.04)
                self.level = np.random.choice(y)
                open(f"process-{os.getpid()}", "w").close()
            def predict(self, x): return np.full(len(x), self.level)

        print(list(dare.sweep(dare.Holder(), Slow(), [64], 400).table["risk"]))
    """
    several = output_of(script(text, tmp_path))
    assert len(list(tmp_path.glob("process-*"))) > 1
    assert output_of(script(text.replace("0.04", "0"), tmp_path, one_core=True)) == several


@pytest.mark.slow
def test_sigterm_stops_a_script_inside_a_users_fit(tmp_path):
    text = """
        class Endless:
            def fit(self, x, y):
                print("fitting", flush=True)
                time.sleep(1000)
            def predict(self, x): pass

        dare.sweep(dare.Holder(), Endless(), [64, 128], 4)
    """
    with script(text, tmp_path) as process:
        process.stdout.readline()
        time.sleep(0.1)
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_code_is_hashed_while_modules_are_being_imported(monkeypatch):
    """A collection of garbage is where another thread may get its turn, so it plays the importer."""
    expected, thresholds = survey(SETTINGS).digest, gc.get_threshold()

    def import_one(phase, info):
        monkeypatch.setitem(sys.modules, f"imported_{len(sys.modules)}", None)

    gc.callbacks.append(import_one)
    gc.set_threshold(100)
    try:
        assert survey(SETTINGS).digest == expected
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(import_one)
