import numpy as np
import pytest

import dare
from dare.reading.spec import Spec


def spec(tmp_path, text):
    (tmp_path / "s.toml").write_text(text, encoding="utf-8")
    return Spec.read(tmp_path / "s.toml")


def test_a_spec_expands_grids_and_imports(tmp_path):
    (tmp_path / "my_targets.py").write_text("def f(x):\n    return x[:, 0]\n")
    experiment = spec(
        tmp_path,
        """\ufeffN-Max = 1000
        [[Problem]]
        Beta = [0.5, 1]
        dim = [1, 3]
        [[Problem]]
        kind = "Regression"
        f = "my_targets:f"
        [[estimators]]
        kind = "MLP"
        width = [8, [16, 4]]
        optimizer = { import = "optax:sgd", learning_rate = 0.1 }
        [[estimators]]
        import = "sklearn.svm:SVR"
        C = [1, 10]
        """,
    ).experiment()
    assert (experiment.sizes, len(experiment.problems)) == ((256, 512), 5)
    assert list(experiment.estimators) == [
        "mlp(width=8)",
        "mlp(width=16/4, depth=2)",
        "SVR(C=1)",
        "SVR(C=10)",
    ]
    assert experiment.problems["regression(dim=1)"].f(np.ones((2, 1))).tolist() == [1, 1]


def test_flags_override_a_spec_and_keep_its_other_settings(tmp_path):
    read = spec(
        tmp_path,
        "sizes = [100, 800]\nproblem = {beta = [1, 2], dim = 3}\n"
        'estimator = [{kind = "mlp", depth = 2}, "knn"]',
    )
    read.override(
        {"n_max": 400},
        {"beta": [0.5]},
        ["mlp", "sieve"],
        ["mlp.width=9", "problem.design=tilted"],
        [],
    )
    experiment = read.experiment()
    assert list(experiment.problems.values()) == [dare.Holder(0.5, 3, design="tilted")]
    assert list(experiment.estimators.values()) == [dare.MLP(depth=2, width=9), dare.Sieve()]
    assert experiment.sizes == (100, 200, 400)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replicate = 3", "Did you mean 'replicates'"),
        ("[problem]\nbetta = 1", "Did you mean 'beta'"),
        ('[estimator]\nkind = "mlp"\nwidht = 1', "Did you mean 'width'"),
        ('[estimator]\nimport = "sklearn.svm:SVR"\nkernal = "rbf"', "Did you mean 'kernel'"),
        ('[estimator]\nkind = "mlp"\nseed = 1', "above the first"),
        ('estimator = "no.such:thing"', "cannot import"),
        ('[problem]\nbeta = "1"', "finite number"),
        ("[problem]\nbeta = 0,5", "not valid TOML"),
        ("[problem]\nbeta = []", "empty list"),
        ("seed = 1\nSeed = 2", "twice"),
        ("sizes = [8, 16]\nn_max = 64", "either sizes"),
        ('scenario = "mirror"\nestimator = "mlp"', "dare adapt"),
        (f"[problem]\nbeta = {[1] * 999}\nnoise = {[1] * 999}", "the grid has"),
    ],
)
def test_bad_specs_are_refused(tmp_path, text, message):
    with pytest.raises(dare.InputError, match=message):
        spec(tmp_path, text).experiment()


def test_a_spec_copied_from_a_web_page_may_have_no_break_spaces(tmp_path):
    assert spec(tmp_path, "n_max\u00a0=\u00a0512").experiment().sizes == (256, 512)
