"""Where the time of a sweep goes.

    python experiments/breakdown.py sweep --n-max 4096
    python experiments/breakdown.py adapt --scenario nuisance --method dann

The arguments are those of `dare`. Stages run on several threads at once, so their times are
thread-seconds, and add up to more than the wall clock. Compilation is taken out of the stage that
caused it. Validation is inside the compiled fit, so it is timed again alone, for the same calls.
"""

import collections
import functools
import importlib
import sys
import tempfile
import threading
import time

started = time.perf_counter()
seconds = collections.Counter()
current = threading.local()


def timed(owner, name, stage):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        label = stage(*arguments) if callable(stage) else stage
        outer, current.stage = getattr(current, "stage", None), label
        start = time.perf_counter()
        try:
            return original(*arguments, **options)
        finally:
            elapsed, current.stage = time.perf_counter() - start, outer
            seconds[label] += elapsed
            seconds[outer] -= elapsed

    setattr(owner, name, wrapper)


def validation_seconds(run):
    import jax
    import numpy as np

    from dare.networks.initialisation import he_network
    from dare.training.architectures import Dense
    from dare.training.empirical_risk import EmpiricalRisk
    from dare.training.loop import CHECKPOINTS
    from dare.training.objectives import SquaredError

    @jax.jit
    def loss(network, x, y, start, stop):
        risk = EmpiricalRisk(Dense(()), SquaredError(y, 0, 1, 1, None), x)
        return risk.on_rows(network, start, stop)

    total = 0.0
    fits = run.table[run.table["estimator"] == "mlp"]
    fits = fits.assign(used=(fits["n"] / fits.get("group_size", 1)).fillna(fits["n"]).astype(int))
    for (n, width), rows in fits.groupby(["used", "width"]) if len(fits) else ():
        network = he_network(jax.random.key(0), (2, *[int(width)] * 3, 1))
        arguments = jax.device_put((network, np.ones((n, 2), "f"), np.ones(n, "f"), 0, n // 5))
        loss(*arguments).block_until_ready()
        start = time.perf_counter()
        for _ in range(CHECKPOINTS + 1):
            loss(*arguments).block_until_ready()
        total += (time.perf_counter() - start) * rows["networks"].sum()
    return total


def main():
    names = "cli", "results.outputs", "sweeps.engine", "sweeps.execute", "sweeps.store"
    cli, report, engine, execute, store = (importlib.import_module(f"dare.{n}") for n in names)
    import jax

    import dare
    from dare.estimators.compiled import JaxEstimator
    from dare.problems.adaptation import AdaptationDraw, Scenario
    from dare.problems.regression import RegressionProblem
    from dare.problems.scoring import RegressionDraw

    seconds["import"] = time.perf_counter() - started

    def on_event(event, duration, **_):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            seconds["lowering and compilation"] += duration
            seconds[getattr(current, "stage", None)] -= duration

    jax.monitoring.register_event_duration_secs_listener(on_event)
    fit = JaxEstimator.estimate
    JaxEstimator.estimate = lambda *arguments: jax.block_until_ready(fit(*arguments))
    timed(execute, "run_task", lambda task, *_: f"fitting {task.cells[0].estimator}")
    timed(RegressionProblem, "draw", "sampling")
    timed(Scenario, "draw", "sampling")
    timed(RegressionDraw, "score", "risk evaluation")
    timed(AdaptationDraw, "score", "risk evaluation")
    timed(dare.Holder, "benchmarks", "reference curve")
    timed(store.os, "fsync", "storage")
    timed(engine, "publish", "storage")
    timed(report, "write_report", "figures")
    with tempfile.TemporaryDirectory() as folder:
        cli.app([*sys.argv[1:], "--out", folder], standalone_mode=False)
        wall, stages = time.perf_counter() - started, collections.Counter(seconds)
        stages["of which validation"] = validation_seconds(dare.load(folder))
    print(f"\n{'wall clock':32s}{wall:7.2f} s")
    for stage, spent in stages.most_common():
        if stage and spent > 0:
            print(f"{stage:32s}{spent:7.2f}")


if __name__ == "__main__":
    main()
