"""A fit that is not good is not `ok`, and reports say no more than was found."""

import dataclasses
import json
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor

import dare
from dare.results.outputs import write_report

LINE = dare.Holder(1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "status"),
    [
        (dare.MLP(learning_rate=3.0), "dead"),
        (MLPRegressor(hidden_layer_sizes=(4,), max_iter=3), "unconverged"),
    ],
)
def test_failed_training_is_named_and_gets_no_verdict(estimator, status):
    result = dare.sweep(LINE, estimator, [256, 512], 3)
    assert set(result.table["status"]) == {status}
    assert (result.rate().cause, result.rate().verdict) == ("training", "inconclusive")
    assert "Training failed or warned" in str(result)
    assert "floor" not in str(result)
    assert f"6 had the status {status!r}" in result.methods()


def test_any_other_warning_is_shown_and_spoils_no_fit():
    class Chatty:
        def fit(self, x, y):
            warnings.warn("a  note\non the data", stacklevel=1)

        def predict(self, x):
            return np.zeros(len(x))

    result = dare.sweep(LINE, Chatty(), [64, 128], 2)
    assert set(result.table["status"]) == {"ok"}
    assert "4 fits warned: UserWarning: a note on the data" in str(result)


@pytest.mark.slow
def test_the_sparse_networks_bound_holds_the_target_or_the_fit_is_flawed():
    problem = dare.Regression(lambda x: 40 * np.sin(5 * x[:, 0]), beta=2)
    free, bounded = (dare.replay(problem, dare.SparseNetwork(bound=b), n=512) for b in (None, 16))
    assert (free.row["status"], bounded.row["status"]) == ("ok", "clipped")
    assert free.row["risk"] < 0.2 < bounded.row["risk"]


def test_a_fit_that_float32_has_rounded_is_flawed():
    mean = dare.JaxPair(lambda key, x, y: y.mean(), lambda level, x: jnp.full(len(x), level))
    problem = dare.Regression(lambda x: 1e6 + 0.01 * x[:, 0], noise=0.01)
    assert dare.replay(problem, mean, n=64).row["status"] == "rounded"


@pytest.mark.parametrize("family", [dare.Holder, dare.LeastFavourable])
def test_only_a_subclass_with_the_same_targets_has_the_benchmarks(family):
    class Renamed(family):
        kind = "renamed"

    class Flat(family):
        def target(self, key, n=None):
            return lambda x: 0 * x[:, 0]

    def benchmarks(problem):
        return {"reference", "floor"} & set(dare.sweep(problem, "knn", [64], 1).table)

    assert benchmarks(Renamed(1, 1)) == benchmarks(family(1, 1)) != set()
    assert not benchmarks(Flat(1, 1))


def test_the_probe_for_twice_the_steps_doubles_the_budget_alone():
    problem, default = dare.Holder(), dare.MLP()
    probe = default.doubled(1024, problem.hints)["steps"]
    before, after = (dare.replay(problem, each, n=1024).row for each in (default, probe))
    assert after["step_budget"] == pytest.approx(2 * before["step_budget"], abs=1)
    assert (after["learning_rate"], after["networks"]) == (
        before["learning_rate"],
        before["networks"],
    )
    assert dataclasses.replace(probe, step_factor=1) == default


@pytest.mark.slow
def test_a_tiny_learning_rate_is_blamed_on_optimisation():
    result = dare.sweep(LINE, dare.MLP(learning_rate=1e-6), [256, 512, 1024, 2048, 4096], 8)
    assert "floor" not in str(result)
    assert result.diagnose().cause == "optimisation"


def test_no_setting_is_blamed_that_the_estimator_lacks():
    result = dare.sweep(LINE, dare.Neighbours(k=3), [64, 256, 1024, 4096], 8)
    diagnosis = result.diagnose()
    assert (result.rate().verdict, diagnosis.cause) == ("slower", "unknown")
    assert not any(word in f"{result}{diagnosis}" for word in ("steps", "width", "cause: a floor"))


@pytest.mark.slow
def test_the_terminal_and_the_stored_report_agree_on_part_of_a_run(cli, tmp_path):
    line = "sweep", "--estimator", "knn", "--n-min", 64, "--out", "run", "--no-diagnose"
    cli(*line, "--n-max", 1024, "--replicates", 6)
    for arguments in ("--n-max", 256, "--replicates", 3), ("--n-max", 2048, "--replicates", 2):
        [record] = json.loads(cli(*line, *arguments, "--json")[1])
        assert f"{record['slope']:.3f}" in (tmp_path / "run" / "slopes.md").read_text()


def test_an_unfinished_run_says_so_in_every_report(tmp_path):
    result = dare.sweep(LINE, "knn", [64, 128, 256], 6, out=tmp_path, shard=(1, 2))
    write_report(result, tmp_path)
    assert result.summary().records()[0]["missing"] == result.missing == 9
    assert "unfinished" in (tmp_path / "methods.txt").read_text()
    assert all("not run" in (tmp_path / name).read_text() for name in ("slopes.md", "slopes.tex"))
    dare.sweep(LINE, "knn", [64, 128, 256], 6, out=tmp_path, shard=(2, 2))
    assert "not run" not in (tmp_path / "slopes.md").read_text()
