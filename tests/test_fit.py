"""`dare fit` on the files in tables/, each of which stands for a way to be misread."""

import json
from pathlib import Path

import pytest

import dare

TABLES = Path(__file__).parent / "tables"
TWO = [-0.507, -0.297]
SLOPES = {
    "pooled-datasets.csv": [-0.5] * 4,
    "unique-seeds.csv": TWO,
    "blocks.csv": TWO,
    "hash-header.dat": [-0.5],
    "hash-label.csv": TWO,
    "crashed-runs.csv": [-0.502, -0.297],
    "standard-error.csv --risk-column mean": TWO[::-1],
    "huge-n.csv --n-column flops": [-0.05],
    "mesh-width.csv --n-column h": [2],
    "gap-outside-window.csv --n-max 400": [-1, -3],
    "gap-outside-window.csv": [-1, None],
    "one-short-curve.csv": [-0.5, None],
    "params-and-tokens.csv": [-0.1],
    "wide.csv --wide": TWO[::-1],
    "wide.csv --risk-column mlp --risk-column knn": TWO,
    "spaced-header.csv": TWO,
    "no-header.dat --n-column 1 --risk-column 2": [-1.5],
    "markdown.md": [-1],
    "size-suffix.csv": [-0.5],
    "utf16.txt": TWO,
    "cp1252.csv": TWO,
}


@pytest.fixture
def fit(cli):
    def run(line):
        name, *flags = line.split()
        code, out, err = cli("fit", TABLES / name, *flags, "--json")
        return None if code else json.loads(out), err

    return run


@pytest.mark.parametrize("line", SLOPES)
def test_slopes(fit, line):
    records, said = fit(line)
    assert [each["slope"] and round(each["slope"], 3) for each in records] == SLOPES[line]
    assert "Read n from" in said
    assert "Ignored columns" in said


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("standard-error.csv", "--risk-column mean or --risk-column error"),
        ("two-risks.csv", "--risk-column val_mse or --risk-column loss"),
        ("wide.csv", "--wide"),
        ("no-header.dat", "--n-column 1 --risk-column 2"),
    ],
)
def test_two_readings_are_refused_with_the_flags_for_each(fit, line, message):
    records, said = fit(line)
    assert (records, message in said) == (None, True)


def test_unused_columns_and_crashed_runs_are_reported(fit):
    records, said = fit("crashed-runs.csv")
    assert [each["failed"] for each in records] == [2, 0]
    assert "status from State; curves from method. Ignored columns: Name." in said


def test_repeated_rows_add_no_certainty(fit):
    [rows] = dare.read_curves(TABLES / "repeated-rows.csv").values()
    [record], _ = fit("repeated-rows.csv")
    assert record["interval"] == pytest.approx(dare.fit_rate(rows.head(5)).interval)


def test_the_theory_of_beta_and_d_is_for_squared_errors(fit):
    [root], said = fit("rmse.csv --risk-column rmse --beta 1 --dim 2")
    assert (root["theory"], root["verdict"], "root" in said) == (-0.25, "matches", True)
    for flags in "--beta 1 --dim 2", "--theory -0.5":
        records, said = fit(f"accuracy.csv --risk-column accuracy {flags}")
        assert {each["verdict"] for each in records} == {"inconclusive"}
        assert "accuracy rises with n" in said


@pytest.mark.parametrize(
    ("name", "shape"), [("floor-undecided.csv", "0.3 + 5 n"), ("floor-stops-early.csv", "1 + 1 n")]
)
def test_floors_without_replicates(fit, name, shape):
    _, said = fit(f"{name} --shapes")
    assert f"{shape}^-0.500" in said
    assert "The floor fits better" in said


def test_a_table_and_a_figure_of_medians(fit, tmp_path):
    records, _ = fit("utf16.txt --median --table t.md --plot t.png")
    assert records[0]["fitted_risk"][0] == pytest.approx((0.095167 + 0.095227) / 2)
    assert "median ± standard error" in (tmp_path / "t.md").read_text("utf-8")
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
