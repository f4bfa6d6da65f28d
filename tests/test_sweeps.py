import numpy as np
import optax
import pandas as pd
import pytest

import dare
from dare.runtime import allowance
from dare.sweeps import plan


class Faulty:
    """Fails in another way at each size."""

    def fit(self, x, y):
        self.n = len(x)
        x[:], y[:] = 0, 0
        if self.n == 32:
            raise RuntimeError("no luck")

    def predict(self, x):
        return {64: np.zeros((len(x), 2)), 128: np.full(len(x), np.nan)}.get(
            self.n, np.zeros(len(x))
        )


class Offset:
    """Local means with a planted risk floor."""

    def fit(self, x, y):
        self.line = np.polyfit(x[:, 0], y, 5)

    def predict(self, x):
        return np.polyval(self.line, x[:, 0]) + 0.3


def test_more_sizes_replicates_and_estimators_change_no_row():
    small = dare.sweep(dare.Holder(), ["mlp", "sieve"], [128, 300], 2, seed=5).table
    large = dare.sweep(dare.Holder(), ["knn", "sieve", "mlp"], [64, 128, 300, 600], 3, seed=5).table
    both = small.merge(large, on=["estimator", "n", "replicate"])
    assert len(both) == 8
    assert both["risk_x"].equals(both["risk_y"])
    assert set(small["path"].dropna()) == {"xla"}


def test_a_new_beta_seed_noise_or_size_compiles_nothing(compilations):
    dare.sweep(dare.Holder(1, 2), ["mlp", "sieve"], [64, 128], 2)
    compilations.clear()
    dare.sweep(dare.Holder(2.5, 2, noise=0.3, radius=900), ["mlp", "sieve"], [50, 700], 3, seed=9)
    assert not compilations


@pytest.mark.slow
def test_batches_across_problems_give_the_same_risks(monkeypatch, pretend):
    """In batches of two, one fit is repeated for d = 1, and one batch mixes problems for d = 2."""
    problems = [dare.Holder(1, 1), dare.Holder(2, 2), dare.Holder(1, 2)]
    arguments = problems, dare.MLP(steps=60, depth=3), [64], 3
    alone = dare.sweep(*arguments).table
    pretend()
    monkeypatch.setattr(allowance, "cores", lambda: 1)
    monkeypatch.setattr(plan, "LARGEST_BATCH", 2)
    together = dare.sweep(*arguments).table
    assert together["width"].equals(alone["width"])
    # At n = 64, rounding can tip a choice of the trainer and move one fit's risk by a sixth.
    differences = abs(together["risk"] / alone["risk"] - 1)
    assert differences.median() < 1e-3
    assert differences.max() < 0.25


def test_failures_are_rows_with_causes_and_spoil_nobody():
    result = dare.sweep(dare.Holder(), [Faulty(), "sieve"], [16, 32, 64, 128, 256], 2)
    rows = result.rows("Faulty").groupby("n").first()
    assert list(rows["status"]) == ["ok", "error", "error", "diverged", "ok"]
    assert "RuntimeError: no luck" in rows["reason"][32]
    assert "shape (8192, 2)" in rows["reason"][64]
    assert (result.rate("Faulty").verdict, result.rate("Faulty").failed) == ("inconclusive", 6)
    assert "4 fits have status 'error'" in str(result)
    clean = dare.sweep(dare.Holder(), "sieve", [16, 32, 64, 128, 256], 2)
    assert list(result.rows("sieve")["risk"]) == list(clean.table["risk"])


def test_divergence_is_not_hidden_by_an_early_checkpoint():
    result = dare.sweep(
        dare.Holder(),
        dare.MLP(width=8, depth=2, steps=200, optimizer=optax.sgd(30.0)),
        [64, 128],
        2,
    )
    assert set(result.table["status"]) == {"diverged"}
    assert "No slope" in str(result)


@pytest.mark.slow
def test_a_smooth_target_declared_rough_is_faster():
    problem = dare.Regression(lambda x: np.sin(4 * x[:, 0]), dim=2, beta=0.5)
    result = dare.sweep(problem, ["mlp", dare.Sieve(width=128)], [128, 512, 2048, 8192], 8)
    assert [rate.verdict for rate in result.summary().rates.values()] == ["faster", "faster"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "cause"),
    [
        (dare.MLP(steps=150), "optimisation"),
        (dare.MLP(width=4), "capacity"),
        (dare.Sieve(width=16), "capacity"),
    ],
)
def test_planted_faults_are_slower_and_diagnosed(estimator, cause):
    result = dare.sweep(dare.Holder(), estimator, [256, 1024, 4096], 32)
    assert result.rate().verdict == "slower"
    diagnosis = result.diagnose()
    assert diagnosis.cause == cause
    assert diagnosis.parts.squared_bias + diagnosis.parts.variance > 0.05
    assert diagnosis.train_loss > diagnosis.noise_variance


@pytest.mark.slow
def test_a_planted_floor_is_diagnosed_and_is_bias():
    problem = dare.Regression(lambda x: x[:, 0] ** 2, beta=2)
    diagnosis = dare.sweep(problem, Offset(), [64, 256, 1024, 4096, 16384], 8).diagnose()
    assert diagnosis.cause == "a floor"
    assert diagnosis.parts.squared_bias == pytest.approx(0.09, rel=0.06)
    assert diagnosis.parts.variance == pytest.approx(6 / 16384, rel=0.6)


def test_grids_name_their_curves_and_give_a_worst_case():
    problems = [dare.Holder(1, 1, fixed_target=k) for k in (0, 1)]
    result = dare.sweep(problems, [dare.Sieve(width=8), dare.Sieve()], [64, 128], 3)
    assert list(result.curves)[:2] == [
        f"{e} on holder(beta=1, dim=1, fixed_target=0)" for e in ("sieve(width=8)", "sieve")
    ]
    means = [result.rate(name).mean_risk for name in result.curves if name.startswith("sieve on")]
    assert list(result.worst_case()["sieve"]) == pytest.approx(np.max(means, axis=0))
    with pytest.raises(dare.InputError, match="name one of"):
        result.rate()


def test_a_replay_is_the_fit_of_the_table():
    result = dare.sweep(dare.Holder(), "mlp", [64, 200], 2, seed=3)
    fit = result.replay(n=200, replicate=1)
    assert fit.row["risk"] == result.table["risk"].iloc[-1]
    assert fit.data.x.shape == (200, 2)
    assert pd.Index(fit.history["step"]).is_monotonic_increasing
    assert fit.history["validation_loss"].min() < fit.history["validation_loss"][0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": [2**30]}, "past the limit"),
        ({"sizes": []}, "at least one size"),
        ({"replicates": 10**4, "sizes": range(8, 500)}, "the grid has"),
        ({"estimator": "seive"}, "Did you mean 'sieve'"),
        ({"estimator": 3}, "not an estimator"),
        (
            {"estimator": dare.KernelRidge(kernel="sobolev"), "problem": dare.Holder(1, 4)},
            "up to 3",
        ),
        ({"estimator": dare.adaptation.Oracle()}, "is for adaptation"),
        ({"problem": dare.Regression(lambda x: x, 2)}, r"must return \(4096,\)"),
        ({"problem": np.sin}, "dare.Regression"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_sweeps_are_refused_before_any_work(changes, message, tmp_path):
    with pytest.raises(dare.InputError, match=message):
        dare.sweep(
            **{"problem": dare.Holder(), "estimator": "sieve", "out": tmp_path / "a", **changes}
        )
    assert not (tmp_path / "a").exists()
