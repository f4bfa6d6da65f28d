import itertools

import numpy as np
import pandas as pd
import pytest

import dare
from dare.reading.spec import Spec

CLEAN = "method,n,replicate,risk\n" + "".join(
    f"{method},{n},{r},{scale * (1 + r / 10) / n**0.5:.5f}\n"
    for method, scale in (("krr", 1), ("knn", 2))
    for n in (500, 1000, 2000)
    for r in (0, 1)
)


def read(tmp_path, text, name="t.csv", **options):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return dare.read_curves(tmp_path / name, **options)


def contents(curves):
    return {
        name: sorted(zip(rows["n"], rows["risk"], strict=True)) for name, rows in curves.items()
    }


VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace(";1000", ";1.000")
    .replace(";2000", ";2.000"),
    "quoted thousands": CLEAN.replace(",1000", ',"1,000"'),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "headers": CLEAN.replace("method,n,replicate,risk", " Method , Sample Size,SEED, Test-MSE "),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Mean risk against n, by method\n\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "reversed": "\n".join([CLEAN.split()[0], *CLEAN.split()[:0:-1]]),
    "two files joined": CLEAN.replace("knn,500,0", "method,n,replicate,risk\nknn,500,0"),
    "index and seconds": "".join(
        f"{i or ''},{line},{i / 7 or 'seconds'}\n" for i, line in enumerate(CLEAN.split())
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_files_read_like_the_clean_one(tmp_path, name):
    clean = read(tmp_path, CLEAN)
    assert dare.fit_rate(clean["knn"]).slope == pytest.approx(-0.5, abs=1e-3)
    assert contents(read(tmp_path, VARIANTS[name])) == contents(clean)


def test_parquet(tmp_path):
    clean = read(tmp_path, CLEAN)
    pd.read_csv(tmp_path / "t.csv").set_index("method").to_parquet(tmp_path / "t.parquet")
    assert contents(dare.read_curves(tmp_path / "t.parquet")) == contents(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n,risk\n1,0.5\n2,0\n", "row 3: risk is 0"),
        ("n,risk\n1,-2\n2,1\n", "row 2: risk is -2"),
        ("n,risk\n1,0.5\n\n2,\n", "row 4: risk is missing"),
        ("n,risk\n1,0.5\n2,3%\n", "row 3: risk is '3%'"),
        ("n,risk\n1,0,5\n2,0,4\n", "row 2 has 3 cells"),
        ("n;risk\n1;0,5\n2;0.4\n", "like the others"),
        ("n;risk\n10;1,250\n20;1,125\n", "may mean 1250 or 1.25"),
        ("n,mse,error\n1,1,1\n", "could each be risk"),
        ("count,value\n1,1\n", "no column 'n' among: count, value"),
        ("n,risk,k\n1,1,1\n2,1,1\n1,1,2\n2,1,2\n", "'k' may or may not name curves"),
        (CLEAN.replace("krr,1000,0", "KRR,1000,0"), "only in letter case"),
        (CLEAN.replace("krr,1000,0", ",1000,0"), "row 4: method is missing"),
        (bytes(range(256)), "save it as UTF-8"),
        ("", "empty"),
        ("n,risk\n", "no rows"),
    ],
)
def test_doubtful_files_get_a_message_with_the_place(tmp_path, text, message):
    with pytest.raises(dare.InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        *itertools.product(
            ["β=1", "√n", "Gölö-Suçsédî", "神经网络"], ["utf-8", "utf-8-sig", "utf-16"]
        ),
        ("Matérn", "cp1252"),
    ],
)
def test_a_label_keeps_its_letters(tmp_path, label, encoding):
    assert set(read(tmp_path, CLEAN.replace("krr", label).encode(encoding))) == {label, "knn"}


def test_options_settle_what_is_ambiguous(tmp_path):
    text = "count;value;k\n10;1,250;1\n20;1,125;1\n10;2,500;2\n20;2,250;2\n"
    options = {"n": "Count", "risk": "value", "decimal": ","}
    assert contents(read(tmp_path, text, by=["k"], **options))["k=2"] == [(10, 2.5), (20, 2.25)]
    assert dare.fit_rate(read(tmp_path, text, replicate="k", **options)["t"]).mean_risk == [
        1.875,
        1.6875,
    ]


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
