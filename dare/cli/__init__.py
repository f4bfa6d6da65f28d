"""The command line. It parses, calls the library and prints. Heavy imports wait for a command."""

import atexit
import gc
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import dare
from dare.core.checks import DeviceWarning, InputError, LabelWarning, Stopped

app = typer.Typer(
    help="Does this estimator reach the rate that the theory promises, and if not, why not?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SpecFile = Annotated[Path | None, Argument(metavar="[SPEC.toml]", help="Flags override it.")]
Betas = Annotated[
    list[float] | None,
    Option(help="The smoothness β. Repeat for a grid. [default: 1; piecewise: 2]"),
]
Dims = Annotated[list[int] | None, Option(help="The dimension d. Repeat for a grid.")]
FeatureDims = Annotated[list[int] | None, Option(help="The dimension d_g of the features.")]
Noises = Annotated[list[float] | None, Option(help="The noise level σ. [default: 1]")]
Radii = Annotated[list[float] | None, Option(help="The radius K of the Hölder ball.")]
Smallest = Annotated[int | None, Option(help="The smallest n. Sizes double. [default: 256]")]
Largest = Annotated[int | None, Option(help="The largest n. [default: 16384]")]
Replicates = Annotated[
    int | None, Option(help="Independent repeats at every n. With --precision, the fewest.")
]
Precision = Annotated[
    float | None,
    Option(help="Add replicates until each slope's interval is within ± this, such as 0.02."),
]
Budget = Annotated[
    int | None,
    Option(help="Let --precision train as much as this many replicates at every n would."),
]
Seed = Annotated[int | None, Option(help="The source of all randomness. [default: 0]")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="PART.KEY=VALUE", help="Any other setting, such as mlp.width=32."),
]
Out = Annotated[
    Path | None,
    Option(help="The run's folder, resumed if it exists. [default: a new one in runs/]"),
]
Json = Annotated[bool, Option("--json", help="Print only a JSON list, with an object per curve.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Only count the fits and estimate time and memory.")
]
Shard = Annotated[
    str | None, Option(metavar="I/K", help="Run the I-th of K parts, from 1, into a shared --out.")
]
Scheduler = Annotated[str | None, Option(help="The address of a Dask scheduler to run on.")]
RetryFailed = Annotated[
    bool, Option("--retry-failed", help="Run the fits in --out again whose status is not ok.")
]
Diagnose = Annotated[
    bool | None, Option(help="Run more fits to find what limits each curve. [default: if slower]")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"dare {dare.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _simulate(setting: str, flags: dict[str, Any]) -> None:
    from dare.cli.simulate import simulate

    simulate(setting, flags)


@app.command()
def sweep(
    spec: SpecFile = None,
    problem: Annotated[
        str | None,
        Option(
            help="holder, besov, piecewise, anisotropic, classification, quantile, least-favourable, "
            "composition or additive. [default: holder, with d = 2]"
        ),
    ] = None,
    estimator: Annotated[
        list[str] | None,
        Option(
            help="mlp, greedy, composite, sieve, sparse, local-polynomial, knn, kernel-ridge, wavelet "
            "or module:name. Repeat for several. [default: mlp, sieve; or as the problem suggests]"
        ),
    ] = None,
    beta: Betas = None,
    dim: Dims = None,
    feature_dim: FeatureDims = None,
    noise: Noises = None,
    radius: Radii = None,
    p: Annotated[
        list[float] | None, Option("--p", help="The index p of a Besov class. [default: 1]")
    ] = None,
    alpha: Annotated[
        list[float] | None, Option(help="The smoothness α of a piecewise target's edge.")
    ] = None,
    betas: Annotated[
        list[str] | None, Option(help="The smoothness along each axis, such as 0.5,2.")
    ] = None,
    quantile: Annotated[
        list[float] | None, Option(help="Estimate this quantile of y, and not its mean.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        Option("--metric", help="Another risk: mae, sup or point. Repeat for several."),
    ] = None,
    n_min: Smallest = None,
    n_max: Largest = None,
    replicates: Replicates = None,
    precision: Precision = None,
    budget: Budget = None,
    seed: Seed = None,
    settings: Settings = None,
    out: Out = None,
    json: Json = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    scheduler: Scheduler = None,
    retry_failed: RetryFailed = False,
    diagnose: Diagnose = None,
) -> None:
    """Measure the rates of estimators against the theory's, such as −2β/(2β+d)."""
    _simulate("regression", locals())


@app.command()
def adapt(
    spec: SpecFile = None,
    scenario: Annotated[
        str | None,
        Option(
            help="translation, skewed, scaling, warp, rotation, gaussian, nuisance, oblique, curved, "
            "covariate-shift, mirror or impossible. [default: translation]"
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(
            help="discrepancy, aligned, oracle, source-only, means, coral, quantiles, mmd, dann, mdd, "
            "importance-weighting, semi-supervised or module:name. Repeat for several. "
            "[default: the first four]"
        ),
    ] = None,
    c_d: Annotated[
        list[float] | None, Option(help="The constant C_d ≥ 1. Repeat for a grid. [default: 2]")
    ] = None,
    beta: Betas = None,
    dim: Dims = None,
    feature_dim: FeatureDims = None,
    noise: Noises = None,
    radius: Radii = None,
    n_min: Smallest = None,
    n_max: Largest = None,
    replicates: Replicates = None,
    precision: Precision = None,
    budget: Budget = None,
    seed: Seed = None,
    settings: Settings = None,
    out: Out = None,
    json: Json = False,
    dry_run: DryRun = False,
    shard: Shard = None,
    scheduler: Scheduler = None,
    retry_failed: RetryFailed = False,
) -> None:
    """Measure target risks under unsupervised domain adaptation."""
    _simulate("adaptation", locals())


@app.command()
def fit(
    source: Annotated[
        Path,
        Argument(
            metavar="FILE_OR_RUN", help="A text table, .gz, .xlsx, Parquet or a run's folder."
        ),
    ],
    beta: Annotated[
        float | None, Option(help="With --dim, gives the theory of a squared error.")
    ] = None,
    dim: Annotated[int | None, Option(help="The dimension d in the theory.")] = None,
    theory: Annotated[float | None, Option(help="The predicted exponent of n itself.")] = None,
    log_power: Annotated[float, Option(help="The theory's power of log n.")] = 0.0,
    n_min: Annotated[float | None, Option(help="The smallest n to use.")] = None,
    n_max: Annotated[float | None, Option(help="The largest n to use.")] = None,
    margin: Annotated[float, Option(help="How near to theory counts as matching.")] = 0.05,
    median: Annotated[bool, Option("--median", help="Fit medians in place of means.")] = False,
    n_column: Annotated[
        str | None, Option(help="The column of sizes, by its name or its place from 1.")
    ] = None,
    risk_column: Annotated[
        list[str] | None, Option(help="The column to fit. Repeat for a curve per column.")
    ] = None,
    replicate_column: Annotated[
        str | None, Option(help="The column that names replicates.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="A column that names curves, 'block' or 'none'. Repeatable.")
    ] = None,
    wide: Annotated[
        bool, Option("--wide", help="Each column of numbers is a curve, or else a size.")
    ] = False,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark, if it is ambiguous.")] = None,
    shapes: Annotated[
        bool, Option("--shapes", help="Also fit a floor and a logarithmic factor.")
    ] = False,
    plot: Annotated[Path | None, Option(help="A new .png or .pdf file for the figure.")] = None,
    table: Annotated[
        Path | None, Option(help="A new .tex or .md file for the means and standard errors.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit rates to a stored run or to any table of risks."""
    flags = locals()
    from dare.cli.fit import fit_file

    fit_file(flags)


@app.command()
def figures(
    run: Annotated[
        Path | None, Argument(metavar="[RUN]", help="Draw this run, not the paper's set.")
    ] = None,
    recompute: Annotated[
        str | None,
        Option(metavar="quick|full", help="Run the specs first, into runs/figures-SIZE."),
    ] = None,
    experiments: Annotated[Path, Option(help="The folder of specs and stored tables.")] = Path(
        "experiments"
    ),
    out: Annotated[
        Path | None, Option(help="Where to write. [default: figures/, or the run]")
    ] = None,
    fits: Annotated[
        bool, Option("--fits", help="Also refit each curve of RUN once, and draw it on the truth.")
    ] = False,
) -> None:
    """Redraw the figures from stored tables, as PDF and PNG."""
    from dare.cli.figures import draw

    draw(run, recompute, experiments, out, fits)


def main() -> None:
    """Bad input and a failing machine end with a message, not a traceback."""
    # Imports and tracing make many objects that are never garbage. Searching them costs a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    usual, said = warnings.showwarning, set()

    def show(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if category not in (LabelWarning, DeviceWarning):
            usual(message, category, *place, **more)
        elif str(message) not in said:
            said.add(str(message))
            print(f"Warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            app()
    except (InputError, Stopped, OSError) as error:
        sys.exit(f"Error: {error}")
