import io
import shutil
import subprocess
from pathlib import Path

import matplotlib
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure

import dare
from dare.core.checks import LabelWarning
from dare.core.sources import written
from dare.paper.figures import all_figures
from dare.report import fonts
from dare.report.markup import latex_table
from dare.report.plots import render
from dare.results.outputs import write_report

LABEL = r"=_a $\x$ 50% <b>&|"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return dare.sweep(
        dare.Holder(1, 1),
        dare.Sieve(name=LABEL),
        [64, 128, 256],
        3,
        out=tmp_path_factory.mktemp("run"),
    )


def test_a_label_stays_text_everywhere(result):
    write_report(result, result.folder)
    assert (
        r"=\_a \$\textbackslash{}x\$ 50\% \textless{}b\textgreater{}\&"
        in (result.folder / "slopes.tex").read_text()
    )
    assert r"=\_a \$\\x\$ 50% \<b\>\&\|" in (result.folder / "slopes.md").read_text()
    assert pd.read_csv(result.folder / "risks.csv")["estimator"][0] == "'" + LABEL
    assert dare.load(result.folder).table["estimator"][0] == LABEL
    assert "<b>" not in result._repr_html_()
    assert "3 sample sizes from 64 to 256 in 3 independent replicates" in result.methods()


def test_plot_draws_the_data_on_the_given_axes_and_leaves_styles_alone(result):
    before, ax = dict.copy(matplotlib.rcParams), Figure().subplots()
    assert result.plot(ax) is ax
    ax.figure.savefig(io.BytesIO())
    assert pytest.approx(result.rate().mean_risk) == list(ax.lines[0].get_ydata())
    assert dict.copy(matplotlib.rcParams) == before


@pytest.fixture(scope="module")
def two_problems():
    problems = [dare.Holder(1, dim, metrics=["mae"]) for dim in (1, 2)]
    estimators = [dare.Sieve(name="σ-ήλιος ĝ₀ é"), dare.Neighbours(name=LABEL, theory=-0.4)]
    return dare.sweep(problems, estimators, [64, 128, 256], 3)


def test_the_figure_names_the_problem_the_metric_and_each_curves_theory(two_problems):
    names = list(two_problems.curves)[2:]
    ax = two_problems.plot(Figure().subplots(), names=names)
    assert (ax.get_title(), ax.get_ylabel()) == ("holder(beta=1, dim=2)", "mean squared error")
    dashed = [line for line in ax.lines if line.get_linestyle() == "--" and len(line.get_xdata())]
    dots = [line for line in ax.lines if line.get_marker() != "None"]
    for name, line, own, theory in zip(names, dashed, dots, (-0.5, -0.4), strict=True):
        assert np.polyfit(*np.log(line.get_data()), 1)[0] == pytest.approx(theory)
        assert line.get_color() == own.get_color()
        assert two_problems.rate(name).verdict in own.get_label()
    assert (
        two_problems.plot(Figure().subplots(), column="mae").get_ylabel() == "mean absolute error"
    )
    ax = two_problems.plot_multiples(Figure().subplots(), names=names)
    assert list(ax.lines[0].get_ydata()) == pytest.approx(two_problems.rate(names[0]).multiples)


def test_a_fit_is_drawn_on_the_truth_and_prints_briefly(two_problems):
    on_a_line, _, on_a_plane, _ = (two_problems.replay(name, n=256) for name in two_problems.curves)
    truth, fit = on_a_line.plot().axes[0].lines[:2]
    assert np.mean((fit.get_ydata() - truth.get_ydata()) ** 2) == pytest.approx(
        on_a_line.row["risk"], rel=1e-4
    )
    errors = on_a_plane.plot().axes[2].collections[0].get_array()
    assert np.mean(errors**2) == pytest.approx(on_a_plane.row["risk"], rel=1e-4)
    assert len(repr(on_a_plane)) < 200
    with pytest.raises(dare.InputError, match="d = 1 or 2"):
        dare.replay(dare.Holder(1, 3), "knn", n=32).plot()


def test_the_table_has_means_and_standard_errors(result):
    by_size = result.table.groupby("n")["risk"]
    rows = [
        line.split(" | ") for line in result.risk_table().markdown().splitlines() if "±" in line
    ]
    printed = [list(map(float, row[1].split(" ± "))) for row in rows[:3]]
    assert np.allclose(printed, np.transpose([by_size.mean(), by_size.sem()]), rtol=0.06)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tables_compile_without_packages(two_problems, tmp_path):
    write_report(two_problems, tmp_path)
    odd = [
        "".join(map(chr, range(32, 127))),
        "αβγδεζηθικλμνξοπρςστυφχψω ΑΓΩ ά ϊ ±×≤√ x²₀ --",
        "[1]",
    ]
    (tmp_path / "odd.tex").write_text(latex_table([[text, "1×10⁻¹²"] for text in odd]), "utf-8")
    body = "\n\n".join(rf"\input{{{name}}}" for name in ("means", "slopes", "odd"))
    document = rf"\documentclass{{article}}\begin{{document}}{body}\end{{document}}"
    line = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-jobname=all", document]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout[-1000:]
    assert b"Missing character" not in (tmp_path / "all.log").read_bytes()


def test_letters_that_cannot_be_shown_get_a_message(result, monkeypatch):
    with pytest.warns(LabelWarning, match="LuaLaTeX"):
        assert "提案手法" in latex_table([["提案手法"]])
    monkeypatch.setattr(fonts, "_family_with", lambda letters: None)
    with pytest.warns(LabelWarning, match="No installed font has the letters 誤差"):
        fonts.cover_letters(result.plot(Figure().subplots()).set_title("誤差 β"))


def test_the_formula_in_the_methods_paragraph_is_the_targets(two_problems):
    assert "A = 1 and ψ(t) = 3.2 ∏ᵢ sin^3(πtᵢ) on [0,1]^2" in two_problems.methods()
    series = two_problems.replay(list(two_problems.curves)[2], n=64).draw.target
    scales = np.asarray(series.scales, float)
    assert np.allclose(np.log2(scales) - np.arange(20) + 1, np.log2(2 * scales[0]), atol=1e-5)
    assert np.allclose(series.heights[:-1], 1 / scales[:-1], rtol=1e-5)
    assert (series.peak, series.power) == pytest.approx((3.2, 3))


@pytest.mark.slow
def test_the_methods_paragraph_has_the_users_code_and_settings(tmp_path):
    from sklearn.svm import SVR

    speed = 7
    problem = dare.Regression(lambda x: np.sin(speed * x[:, 0]), errors="student-t(3)", noise=0.5)
    dare.sweep(problem, SVR(C=3, epsilon=lambda n: 8 / n), [16, 32], 2, out=tmp_path)
    text = dare.load(tmp_path).methods()
    for part in (
        "lambda x: np.sin(speed * x[:, 0]) with (speed=7)",
        "X was uniform on [0,1]^1",
        "σ = 0.5 and independent ε ~ Student's t(3), scaled to variance 1",
        "SVR(C=3, epsilon=lambda n: 8 / n)",
        "epsilon = 0.5, 0.25",
        "Told nothing but the samples",
    ):
        assert part in text
    assert all(part in written(optax.adam(0.003, b2=0.95)) for part in ("b2=0.95", "0.003"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:constrained_layout")
def test_every_figure_draws_inside_its_page_with_truetype_fonts():
    root = Path(__file__).parents[1]
    for name, figure in all_figures(root / "experiments" / "results"):
        pdf = render(figure, "pdf")
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
        assert figure.get_tightbbox().width <= figure.get_figwidth() + 0.01, name
        assert (root / "figures" / f"{name}.png").exists()
