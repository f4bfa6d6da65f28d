"""`dare sweep` and `dare adapt`."""

import datetime
import importlib
import itertools
import json
import os
import re
import signal
import sys
import threading
from collections.abc import Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

from dare.core.checks import InputError, Stopped
from dare.core.statuses import MEASURED
from dare.reading.spec import Spec
from dare.report.markup import plain_table
from dare.report.tables import terms_table
from dare.results import sweeps
from dare.results.result import Result
from dare.runtime import devices
from dare.runtime.cache import keep_compiled_code
from dare.sweeps import resume
from dare.sweeps.plan import BARE_PRECISION, Experiment

MAX_COLUMNS = 4
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
"""Ctrl-C, and the signal with which a batch system ends a job."""
GRACE = 20.0
"""Seconds that SIGTERM waits for the running fits. Slurm and Kubernetes allow 30 by default."""


def _interrupt(received: int, _: object) -> None:
    """The first signal waits for the running fits. A second ends the process, whatever it does."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if received == signal.SIGTERM:
        deadline = threading.Timer(GRACE, signal.raise_signal, [received])
        deadline.daemon = True
        deadline.start()
    os.write(2, b"\nWaiting for the running fits. A second interrupt abandons them.\n")
    raise KeyboardInterrupt


def simulate(setting: str, flags: dict[str, Any]) -> None:
    def given(*names: str) -> dict[str, Any]:
        return {name: flags[name] for name in names if flags.get(name) is not None}

    keep_compiled_code()
    problem = given("beta", "dim", "feature_dim", "noise", "radius", "metrics")
    problem |= given("p", "alpha", "quantile")
    if betas := flags.get("betas"):
        problem["betas"] = [_numbers("--betas", each) for each in betas]
    if kind := flags.get("problem") or flags.get("scenario"):
        problem["kind"] = kind
    preset = (
        Spec.of_preset(flags["problem"]) if flags.get("problem") and not flags["spec"] else None
    )
    spec = preset or Spec.read(flags["spec"], setting)
    names = flags.get("estimator") or flags.get("method") or []
    numbers = given("n_min", "n_max", "replicates", "precision", "budget", "seed")
    is_bare = not (preset or given("spec", "replicates", "precision", "shard"))
    if setting == "regression" and is_bare:
        bare = {"precision": BARE_PRECISION.half_width, "budget": BARE_PRECISION.budget}
        numbers = bare | numbers
    spec.override(numbers, problem, names, flags["settings"] or [], flags.get("c_d") or [])
    experiment, out = spec.experiment(), flags["out"] or spec.out
    out = out and out.expanduser()
    shard = _shard(flags["shard"], out)
    if flags["dry_run"]:
        _dry_run(experiment, out, shard, flags["retry_failed"], flags["json"])
        return
    out = out or _new_folder("adapt" if setting == "adaptation" else "sweep")
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)
    # Importing matplotlib takes a while, so it overlaps the fits.
    report = ThreadPoolExecutor(1).submit(importlib.import_module, "dare.results.outputs")
    try:
        result = sweeps.run(
            experiment,
            out=out,
            client=flags["scheduler"],
            shard=shard,
            progress=True,
            retry_failed=flags["retry_failed"],
            will_report=True,
        )
    except sweeps.Interrupted as stop:
        print(
            f"Interrupted: {stop}. To resume, run the same command with --out {out}",
            file=sys.stderr,
        )
        raise typer.Exit(130) from None
    except Stopped as stop:
        raise Stopped(f"{stop}. To resume, run the same command with --out {out}") from None
    files = report.result().write_report(result, out)
    # A preset has estimators that are known to be slower, and a diagnosis would double its time.
    is_skipped = flags["shard"] or flags["scheduler"] or setting == "adaptation" or spec.is_preset
    diagnose = False if is_skipped else None
    _print(result, flags["json"], diagnose if flags.get("diagnose") is None else flags["diagnose"])
    print(
        f"\nTable: {out / 'risks.csv'}",
        *(f"Plot:  {f}" for f in files if f.suffix == ".png"),
        sep="\n",
        file=sys.stderr if flags["json"] else sys.stdout,
    )
    if len(result.table) and not result.table["status"].isin(MEASURED).any():
        raise InputError(f"every fit failed: {result.table['reason'].iloc[0]}")


def _print(result: Result, as_json: bool, diagnose: bool | None) -> None:
    summary, *of_metrics = result.summaries().values()
    unexplained = {name: rate for name, rate in summary.rates.items() if rate.cause != "linearity"}
    slower = [name for name, rate in unexplained.items() if rate.verdict == "slower"]
    names = summary.rates if diagnose else slower[:2] if diagnose is None else []
    diagnoses = {}
    for name in names:
        print(f"Diagnosing {name}; --no-diagnose skips this.", file=sys.stderr)
        diagnoses[name] = result.diagnose(name)
    if as_json:
        records = summary.records()
        for record in records:
            if diagnosis := diagnoses.get(record["estimator"]):
                record |= {"cause": diagnosis.cause, "diagnosis": str(diagnosis)}
        for each in of_metrics:
            by_curve = {record["estimator"]: record for record in each.records()}
            for record in records:
                record.setdefault("metrics", {})[each.column] = by_curve[record["estimator"]]
        print(json.dumps(records, indent=1))
        print(*result.caveats(), sep="\n", end="\n" * bool(result.caveats()), file=sys.stderr)
        return
    settings = result.settings
    if len(settings["problems"]) == 1:
        print(f"{next(iter(settings['problems']))}: {result.scope()}\n")
    if 0 < len(summary.rates) <= MAX_COLUMNS:
        multiples = any(rate.reference for rate in summary.rates.values())
        print(f"Mean risk{', its multiple of the reference,' * multiples} and (local slope)")
        print(plain_table(summary.by_size()), end="\n\n")
    if "joint_risk" in result.table:
        print(f"Mean terms of the bounds at n = {settings['sizes'][-1]}")
        print(
            plain_table(terms_table({name: result.rows(name) for name in result.curves})),
            end="\n\n",
        )
    findings = (f"\n{name}. {diagnosis}" for name, diagnosis in diagnoses.items())
    print(summary, *of_metrics, sep="\n\n")
    for line in *result.caveats(), *findings:
        print(line)


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]() ").split(",")]
    except ValueError:
        raise InputError(f"{flag} is {text!r}; write it like 0.5,2") from None


def _shard(text: str | None, out: Path | None) -> tuple[int, int]:
    if text is None:
        return 1, 1
    if not (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)):
        raise InputError(f"--shard is {text!r}; write it like 3/10")
    if out is None:
        raise InputError("--shard needs --out, the folder that all shards share")
    if not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(
            f"--shard is {text}; shards count from 1/{match[2]} to {match[2]}/{match[2]}"
        )
    return int(match[1]), int(match[2])


def _new_folder(stem: str) -> Path:
    for number in itertools.count(1):
        folder = Path("runs") / f"{stem}-{number:03d}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder
    raise AssertionError


def _dry_run(
    experiment: Experiment, out: Path | None, shard: tuple[int, int], retry: bool, as_json: bool
) -> None:
    stored = resume.look_into(out, experiment)
    experiment, standing = stored.experiment, stored.standing(retry_failed=retry)
    missing = [cell for cell in experiment.cells(shard) if cell not in standing]
    threads = devices.threads(experiment.memory())
    seconds = round(5 + sum(task.cost for task in experiment.tasks(missing, threads)) / threads)
    gigabytes = round(0.7 + threads * experiment.memory() / 2**30, 1)
    fits, most_seconds = len(experiment.cells(shard)), seconds
    if experiment.precision:
        one_each = [cell for cell in experiment.cells() if not cell.replicate]
        each = sum(task.cost for task in experiment.tasks(one_each, threads)) / threads
        most_seconds += round(each * max(experiment.precision.budget - experiment.replicates, 0))
    if as_json:
        plan = {"fits": fits, "to_run": len(missing), "seconds": seconds, "gigabytes": gigabytes}
        print(json.dumps(plan | {"most_seconds": most_seconds}))
        return
    parts: tuple[Sized, ...] = experiment.problems, experiment.estimators, experiment.sizes
    print(
        "{} problems × {} estimators × {} sizes".format(*map(len, parts)),
        f"× {experiment.replicates} replicates",
    )
    print(f"{fits} fits, of which {len(missing)} are still to run")
    print(
        f"Estimated time {datetime.timedelta(seconds=seconds)} "
        f"and memory {gigabytes} GB on {threads} CPU cores"
    )
    if experiment.precision:
        print(
            f"That is the first round. More follow until each slope is within "
            f"±{experiment.precision.half_width:g}, for at most "
            f"{datetime.timedelta(seconds=most_seconds)} in all"
        )
