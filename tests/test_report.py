import io
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

import dare
from dare.paper.figures import all_figures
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
    assert list(ax.lines[0].get_ydata()) == result.rate().mean_risk
    assert dict.copy(matplotlib.rcParams) == before


@pytest.mark.slow
def test_every_figure_draws_inside_its_page_with_truetype_fonts():
    root = Path(__file__).parents[1]
    for name, figure in all_figures(root / "experiments" / "results"):
        pdf = render(figure, "pdf")
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
        assert figure.get_tightbbox().width <= figure.get_figwidth() + 0.01, name
        assert (root / "figures" / f"{name}.png").exists()
