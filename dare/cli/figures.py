"""`dare figures`."""

from pathlib import Path

from dare.core import checks
from dare.core.checks import InputError
from dare.paper.figures import all_figures
from dare.results.outputs import save, write_report
from dare.results.result import load


def draw(run: Path | None, size: str | None, experiments: Path, out: Path | None) -> None:
    if run is not None:
        if size is not None:
            raise InputError("--recompute is for the paper's figures; leave out the run")
        if not (paths := write_report(load(run), out or run)):
            raise InputError(f"{run} has no curve with two finished sizes yet")
        print(*paths, sep="\n")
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
