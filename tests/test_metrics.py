"""Metrics, their theories, and what estimators are told."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.metrics import mean_pinball_loss

import dare
from dare.problems import metrics

SIZES = [64, 128, 256]
ZERO = dare.JaxPair(lambda key, x, y: 0 * y[0], lambda zero, x: jnp.full(len(x), zero))


def product(x):
    return x[:, 0] * x[:, 1]


@pytest.mark.parametrize("batched", [False, True])
def test_metrics_have_their_closed_forms(pretend, batched):
    if batched:
        pretend()
    own = {
        "mae": "mae",
        "sup": "sup",
        "centre": "point",
        "there": "point(0.5, 0.2)",
        "bias": lambda prediction, truth: prediction - truth,
        "weighted": lambda prediction, truth, x: jnp.mean(x[:, 0] * (truth - prediction)),
        "pinball": lambda y_true, y_pred: mean_pinball_loss(y_true, y_pred, alpha=1.0),
        "edge": dare.Metric(lambda prediction, truth: truth - prediction, [[1, 0.3], [1, 0.5]]),
    }
    row = dare.sweep(dare.Regression(product, 2, metrics=own), ZERO, [16], 1).table.iloc[0]
    # The largest error is at a corner, which no random point reaches.
    exact = {"sup": 1, "centre": 1 / 16, "there": 0.01, "edge": 0.4}
    assert dict(row[list(exact)]) == pytest.approx(exact)
    means = {"risk": 1 / 9, "mae": 1 / 4, "bias": -1 / 4, "weighted": 1 / 6, "pinball": 1 / 4}
    assert dict(row[list(means)]) == pytest.approx(means, abs=4 * 0.22 / np.sqrt(8192))


def test_metrics_and_theories_change_no_risk():
    plain = dare.Holder(1, 3, 1, reveal_features=True)
    more = dataclasses.replace(plain, metrics={"s": "sup", "e": lambda p, t: p - t}, theory=-0.1)
    first, second = (dare.sweep(each, "knn", SIZES, 2).table for each in (plain, more))
    assert first.equals(second.drop(columns=["s", "e"]))


def test_each_column_has_its_own_theory_or_none(tmp_path):
    own = {"mae": "mae", "sup": "sup", "mine": lambda p, t: abs(p - t), "bare": lambda p, t: p**2}
    problem = dare.Holder(1, 2, metrics=own, theory={"mine": -0.4})
    rivals = ["knn", dare.Neighbours(k=3, name="fixed", theory={"risk": 0, "mae": None})]
    result = dare.sweep(problem, rivals, SIZES, 2, out=tmp_path)
    for run in result, dare.load(tmp_path):
        theories = [run.rate("knn", column=column).theory for column in ("risk", *own)]
        assert theories == [-0.5, -0.25, -0.25, -0.4, None]
        assert run.theory("knn", "sup") == dare.Theory(-0.25, log_power=0.25)
        assert (run.rate("fixed").theory, run.rate("fixed", column="mae").theory) == (0, None)
        assert run.rate("knn", column="k").theory is None
    slopes = [result.rate(name, column="sup").slope for name in ("knn", "fixed")]
    assert result.compare("knn", "fixed", column="sup").difference == pytest.approx(
        -np.diff(slopes)[0]
    )
    assert result.plot(column="sup").get_ylabel() == "mean largest absolute error"
    assert "largest absolute error" in result.methods("sup")
    assert "No theory was stated for bare" in result.methods("bare")
    assert "slope of mine" in str(result)


def test_a_power_of_log_n_is_part_of_the_theory():
    n = 2 ** np.arange(8, 15)
    table = {"n": n, "risk": (np.log(n) / n) ** (2 / 3)}
    rate = dare.fit_rate(table, dare.Theory(-2 / 3, log_power=2 / 3))
    assert (rate.verdict, rate.theory) == ("matches", -2 / 3)
    assert rate.predicted_slope == pytest.approx(rate.slope)
    assert dare.fit_rate(table, -2 / 3).verdict == "slower"


def test_a_copy_with_another_beta_has_another_default_theory_and_keeps_a_stated_one():
    assert dataclasses.replace(dare.Holder(1, 2), beta=2).theory == pytest.approx(-2 / 3)
    assert dataclasses.replace(dare.Holder(1, 2, theory=-0.5), beta=2).theory == -0.5


def test_the_reference_explains_only_its_own_theory():
    result = dare.sweep(dare.Holder(1, 1), "sieve", [256, 1024, 4096], 8)
    rate = result.rate(theory=-0.9)
    assert rate.slope == pytest.approx(rate.reference_slope, abs=0.05)
    assert (rate.verdict, rate.cause) == ("slower", "unknown")


def test_a_theory_tells_nothing_and_a_blind_estimator_hears_nothing():
    def sweep(estimator, **settings):
        problem = dare.Regression(product, 2, design="manifold", manifold_dim=1, **settings)
        return dare.sweep(problem, estimator, SIZES, 2)

    knn = dare.Neighbours(tuning="formula")
    rivals = [knn, dare.Blind(knn), DummyRegressor()]
    told, stated = sweep(rivals, beta=0.5), sweep(rivals, theory=-0.5)
    assert [list(run.rows("knn")["k"].unique()) for run in (told, stated)] == [
        [3, 4, 6],
        [6, 9, 14],
    ]
    for run in told, stated:
        # k = √n / 3 is the default for β = 1 and both inputs.
        assert list(run.rows("blind knn")["k"].unique()) == [3, 4, 6]
        assert {rate.theory for rate in run.summary().rates.values()} == {-0.5}
    for report in str(told), told.methods():
        assert "Told β = 0.5 and d_g = 1: knn." in report
        assert "Told nothing but the samples: blind knn; DummyRegressor." in report
        assert "k is a formula in β" in report
    assert [record["told"] for record in stated.summary().records()] == [{"dim": 1}, {}, {}]


@pytest.mark.slow
def test_a_blind_network_is_the_same_whatever_the_problem_claims():
    blind = dare.Blind(dare.MLP(), name="b")
    claims = {}, {"beta": 4}
    risks = {
        dare.replay(dare.Regression(product, 2, **c), blind, n=2000).row["risk"] for c in claims
    }
    assert len(risks) == 1
    assert blind.told(dare.Holder(2, 8, 2).hints, 8) == dare.Hints(None, 8)


def test_a_corrected_theory_resumes_and_an_edited_metric_does_not(tmp_path):
    def sweep(metric, name="m", **settings):
        problem = dare.Holder(1, 1, metrics={name: metric}, **settings)
        return dare.sweep(problem, "knn", SIZES, 2, out=tmp_path)

    sweep(lambda p, t: abs(p - t))
    journals = set(tmp_path.glob("journal/*"))
    sweep(lambda p, t: abs(p - t), theory={"m": -0.3})
    assert dare.load(tmp_path).rate(column="m").theory == -0.3
    assert set(tmp_path.glob("journal/*")) == journals
    with pytest.raises(dare.InputError, match="the m was"):
        sweep(lambda p, t: abs(p - t) ** 3)
    with pytest.raises(dare.InputError, match=r"metrics\[0\]: stored \"m\", now \"other\""):
        sweep(lambda p, t: abs(p - t), "other")


@pytest.mark.slow
def test_the_command_reports_every_metric(cli, tmp_path):
    line = "sweep", "--estimator", "knn", "--metric", "sup", "--n-max", 1024, "--replicates", 2
    [record] = json.loads(cli(*line, "--out", "run", "--json", "--no-diagnose")[1])
    assert (record["metrics"]["sup"]["theory"], record["told"]) == (-0.25, {})
    assert (tmp_path / "run" / "rates-sup.pdf").exists()
    again = json.loads(cli("fit", "run", "--risk-column", "sup", "--json")[1])
    assert again == [record["metrics"]["sup"]]
    assert dare.load(tmp_path / "run").replay(n=256).row["sup"] > 0


def test_a_new_metric_is_one_function_and_a_name(monkeypatch):
    median = dare.Metric(lambda prediction, truth: np.median(abs(prediction - truth)))
    monkeypatch.setitem(metrics.METRICS, "median", median)
    problem = dare.Regression(lambda x: x[:, 0], metrics="median")
    assert dare.replay(problem, ZERO, n=16).row["median"] == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"theory": [-0.5]}, r"theory is \[-0.5\]"),
        ({"theory": 0.5}, "not positive"),
        ({"theory": {"mae": -0.4}}, "unknown column in theory 'mae'"),
        ({"metrics": ["mea"]}, "Did you mean 'mae'"),
        ({"metrics": {"risk": "mae"}}, "which the table uses"),
        ({"metrics": "point(0.3)"}, r"not \[k, 2\]"),
        ({"metrics": "point", "design": "spherical"}, "needs its point"),
        ({"metrics": {"a": lambda p, t: p[:3]}}, "in metrics, 'a' failed"),
    ],
)
def test_bad_metrics_and_theories_are_refused(settings, message):
    with pytest.raises(dare.InputError, match=message):
        dare.sweep(dare.Holder(**settings), "knn", SIZES, 1)


@pytest.mark.parametrize("options", [{"theory": [-0.5]}, {"column": "mae"}, {"window": 5}])
def test_a_bad_option_is_not_swallowed_by_a_summary(options):
    with pytest.raises(dare.InputError, match=next(iter(options))):
        dare.sweep(dare.Holder(), "knn", SIZES, 1).summary(**options)
