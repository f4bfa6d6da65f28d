"""`dare figures`."""

import sys
from pathlib import Path

from dare.core import checks
from dare.core.checks import InputError
from dare.paper.figures import all_figures
from dare.results.outputs import save, write_report
from dare.results.result import Result, load


def draw(
    run: Path | None, size: str | None, experiments: Path, out: Path | None, fits: bool
) -> None:
    if fits and run is None:
        raise InputError("--fits needs a run")
    if run is not None:
        if size is not None:
            raise InputError("--recompute is for the paper's figures; leave out the run")
        result = load(run)
        if not (paths := write_report(result, out or run)):
            raise InputError(f"{run} has no curve with two finished sizes yet")
        print(*paths, sep="\n")
        if fits:
            _draw_fits(result, out or run)
        return
    tables = experiments / "results"
    if size is not None:
        checks.one_of("size for --recompute", size, ("quick", "full"))
        from dare.cli.simulate import keep_compiled_code
        from dare.paper.recompute import recompute

        keep_compiled_code()
        out = out or Path("runs") / f"figures-{size}"
        tables = recompute(experiments, out, quick=size == "quick")
    out = out or Path("figures")
    for name, figure in all_figures(tables):
        out.mkdir(parents=True, exist_ok=True)
        print(*save(figure, out / name), sep="\n")


def _draw_fits(result: Result, folder: Path) -> None:
    from dare.cli.simulate import keep_compiled_code

    keep_compiled_code()
    for number, name in enumerate(result.curves, 1):
        try:
            figure = result.replay(name, n=int(result.rows(name)["n"].max())).plot()
        except InputError as error:
            print(f"{name} is not drawn: {error}", file=sys.stderr)
        else:
            print(*save(figure, folder / f"fit-{number}"), sep="\n")
