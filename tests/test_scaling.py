"""Settings that depend on n."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

import dare
from dare.core import formulas
from dare.reading.spec import Spec

LINE = dare.Holder(1, 1)


@given(st.integers(8, 2**22), st.floats(0.1, 9), st.integers(1, 9))
def test_a_formula_is_the_arithmetic_that_it_shows(n, factor, root):
    text = f"max({factor} * n ** (1/{root}), 2) - ceil(log2(n)) / sqrt(n) + -n // 3"
    wanted = max(factor * n ** (1 / root), 2) - math.ceil(math.log2(n)) / math.sqrt(n) + -n // 3
    assert formulas.parse("x", text)(n) == formulas.parse("x", text.replace("**", "^"))(n) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "n.real",
        "[n][0]",
        "(lambda: n)()",
        "'a' * n",
        "m",
        "4n",
        "n+" * 200 + "n",
    ],
)
def test_a_formula_holds_nothing_but_arithmetic(text):
    with pytest.raises(dare.InputError, match=r"width is .* give a number, or a formula"):
        dare.MLP(width=text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scaled", "fixed", "column", "values"),
    [
        (dare.Neighbours(k=lambda n: n**0.5), lambda k: dare.Neighbours(k=k), "k", [8, 14]),
        (dare.Sieve(width="4 * n ** (1/3)"), lambda w: dare.Sieve(width=w), "width", [16, 23]),
        (
            dare.Sieve(penalty="1 / n"),
            lambda p: dare.Sieve(penalty=p),
            "penalty",
            [1 / 64, 1 / 200],
        ),
        (dare.MLP(steps=lambda n: n / 2), lambda s: dare.MLP(steps=s), "step_budget", [32, 100]),
        (KNeighborsRegressor(lambda size: size**0.5), KNeighborsRegressor, "n_neighbors", [8, 14]),
        (lambda n: KNeighborsRegressor(n**0.5), KNeighborsRegressor, "n_neighbors", [8, 14]),
        # Its default is a whole number, but it takes any.
        (KernelRidge(alpha="n / 80"), KernelRidge, "alpha", [0.8, 2.5]),
        (
            make_pipeline(
                FunctionTransformer(lambda x: x), DecisionTreeRegressor(max_depth="log(n)")
            ),
            lambda depth: DecisionTreeRegressor(max_depth=depth),
            "decisiontreeregressor__max_depth",
            [4, 5],
        ),
    ],
)
def test_a_scaled_setting_gives_the_rows_of_its_values(scaled, fixed, column, values):
    table = dare.sweep(dare.Holder(), scaled, [64, 200], 1).table
    assert list(table[column]) == values
    for row, value in zip(table.itertuples(), values, strict=True):
        assert row.risk == dare.replay(dare.Holder(), fixed(value), n=row.n).row["risk"]


def test_a_users_class_may_call_its_own_function_of_n():
    class Mean:
        def __init__(self, rows):
            self.rows = rows

        def fit(self, x, y):
            self.level = y[: self.rows(len(y))].mean()

        def predict(self, x):
            return np.full(len(x), self.level)

    assert dare.replay(LINE, Mean(lambda n: n // 2), n=64).row["status"] == "ok"


def test_what_cross_validation_chose_reaches_the_table():
    search = GridSearchCV(KNeighborsRegressor(), lambda n: {"n_neighbors": [1, n // 8]}, cv=2)
    fit = dare.replay(LINE, search, n=160)
    assert fit.row["n_neighbors"] == fit.model.fitted.best_params_["n_neighbors"] == 20
    fit = dare.replay(LINE, make_pipeline(RidgeCV([0.3, 7])), n=160)
    assert fit.row["ridgecv__alpha"] == fit.model.fitted[-1].alpha_


def test_a_formula_is_stored_and_an_edited_function_is_refused(tmp_path):
    result = dare.sweep(LINE, dare.Neighbours(k="n / 16"), [64, 128], 2, out=tmp_path / "a")
    assert (
        dare.load(tmp_path / "a").replay(n=128, replicate=1).row["risk"] == result.table["risk"][3]
    )
    assert "k = 4, 8" in result.methods()
    dare.sweep(LINE, dare.Neighbours(k=lambda n: n / 16), [64, 128], 2, out=tmp_path / "b")
    with pytest.raises(dare.InputError, match="at n = 128"):
        # The cheapest fit is as it was.
        dare.sweep(LINE, dare.Neighbours(k=lambda n: n**2 / 1024), [64, 128], 2, out=tmp_path / "b")


@pytest.mark.slow
def test_a_spec_takes_formulas_theories_and_imports(tmp_path):
    (tmp_path / "spec.toml").write_text("""
        sizes = [64, 512]
        [problem]
        name = "Heavy"
        errors = ["Student-t(2)", "gaussian"]
        design = "correlated(-0.5)"
        metrics = ["mae", "sklearn.metrics:max_error"]
        theory = { max_error = { exponent = -0.25, log_power = 0.5 } }
        [[estimator]]
        kind = "mlp"
        width = "4 * n ** (1/3)"
        activation = "jax.nn:gelu"
        loss = "pinball(0.9)"
        optimizer = { import = "optax:sgd", learning_rate = "1 / n" }
        blind = true
        [[estimator]]
        import = "sklearn.tree:DecisionTreeRegressor"
        max_features = "sqrt"
        min_samples_leaf = "n ^ 0.5"
        theory = -0.3
    """)
    experiment = Spec.read(tmp_path / "spec.toml").experiment()
    problem = experiment.problems["Heavy(errors=Student-t(2))"]
    assert problem.theories() == {"risk": dare.Theory(-0.5), "max_error": dare.Theory(-0.25, 0.5)}
    network, tree = (experiment.estimator_at(name, 512) for name in experiment.estimators)
    assert (network.width, network.activation, network.blind) == (32, "gelu", True)
    assert network.optimizer.update(1.0, network.optimizer.init(0.0))[0] == -1 / 512
    assert (tree.model.min_samples_leaf, tree.model.max_features, tree.theory) == (23, "sqrt", -0.3)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (dare.MLP(width="9 ** 9 ** 9 ** 9"), "width fails at n = 64: OverflowError"),
        (dare.Sieve(width=lambda n: 0 if n == 128 else 8), "at n = 128, width is 0"),
        (KNeighborsRegressor(lambda n: 100 - n), "at n = 128, The 'n_neighbors' parameter"),
    ],
)
def test_a_bad_value_at_any_size_is_refused_before_any_work(estimator, message, tmp_path):
    with pytest.raises(dare.InputError, match=message):
        dare.sweep(LINE, estimator, [64, 128, 256], 1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
