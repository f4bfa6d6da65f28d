"""The measurements in docs/results.md that are not sweeps. Name some, or none for all.

    python experiments/checks.py bare resume

Those that print seconds need an idle machine.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import dare
from dare.core.data import Keys


def start(*arguments, folder):
    line = [sys.executable, "-m", "dare", *map(str, arguments)]
    environment = os.environ | {"XDG_CACHE_HOME": folder}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(line, cwd=folder, env=environment, **options)


def measured(*arguments, folder):
    """The output of a command, its seconds, and its peak memory in GB."""
    began, process = time.perf_counter(), start(*arguments, folder=folder)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"dare {arguments} failed")
    return output, time.perf_counter() - began, usage.ru_maxrss / 2**20


def bare(folder):
    """The commands with no arguments. Only the first sweep has to compile."""
    for seed in range(81, 84):
        print(f"sweep: {measured('sweep', '--seed', seed, folder=folder)[1]:.1f} s")
    print(f"adapt: {measured('adapt', folder=folder)[1]:.1f} s")
    print(f"--help: {measured('--help', folder=folder)[1]:.2f} s")


def reference(folder):
    """The approximate reference over the exact one."""
    from dare.problems.reference import Covariance

    for beta, dim in (
        (0.5, 1),
        (1, 1),
        (2, 1),
        (0.5, 2),
        (1, 2),
        (2, 2),
        (1, 3),
        (2, 3),
        (1, 4),
        (3, 4),
    ):
        c = Covariance(beta, dim, None)
        print(
            beta,
            dim,
            [round(c.approximate_risk(n, 1) / c.exact_risk(n, 1), 3) for n in (1024, 2048)],
        )


def resume(folder):
    """Kills one run at 20 random moments while it fits, and compares it with a whole one."""
    line = "sweep", "--n-max", 4096, "--replicates", 32, "--no-diagnose", "--out"
    measured(*line, "whole", folder=folder)
    run, done = Path(folder) / "killed", []
    for delay in np.random.default_rng(0).uniform(0, 1.0, 20):
        journals, process = len(list(run.glob("journal/*"))), start(*line, run, folder=folder)
        while len(list(run.glob("journal/*"))) == journals and process.poll() is None:
            time.sleep(0.01)
        time.sleep(delay + len(done) / 12)
        process.kill()
        process.wait()
        done.append(len(dare.load(run).table))
    measured(*line, run, folder=folder)
    print("rows after each kill:", done)
    print("equal:", dare.load(run).table.equals(dare.load(Path(folder) / "whole").table))


def scaling(folder):
    """Ten times the replicates; n = 2²⁰; and many small sweeps in one process."""
    import jax

    for replicates in 8, 8, 80:
        _, seconds, peak = measured(
            "sweep", "--n-max", 4096, "--replicates", replicates, "--no-diagnose", folder=folder
        )
        print(f"{replicates} replicates: {seconds:.1f} s, {peak:.2f} GB")
    large = (
        "sweep",
        "--beta",
        2,
        "--n-min",
        2**19,
        "--n-max",
        2**20,
        "--replicates",
        2,
        "--no-diagnose",
    )
    print("n = 2^20: {:.0f} s, {:.2f} GB".format(*measured(*large, folder=folder)[1:]))
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    for i in range(201):
        dare.sweep(
            dare.Holder(0.5 + i / 100, 2, noise=1 + i / 100),
            ["mlp", "sieve"],
            [32, 64],
            2,
            i,
            progress=False,
        )
        if i % 100 == 0:
            compiled = sum(event.endswith("backend_compile_duration") for event in events)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(f"sweep {i}: {peak} MB, {compiled} compilations")


def sieve_precision(folder):
    """The sieve's Gram solve against a QR solve, where it is worst conditioned."""
    import jax

    problem, n, penalty = dare.Holder(0.5, 1), 2**14, 1e-9
    x, y = problem.draw(Keys(0, 0), n).samples
    model = (
        dare.Sieve(width=1024, penalty=penalty)
        .estimate(jax.random.key(0), (x, y), problem.hints)
        .model
    )
    features = model.kinks(x, y)[:, :-1]
    q, r = np.linalg.qr(np.vstack([features, np.sqrt(n * penalty) * np.eye(1026)[2:]]))
    exact = features @ np.linalg.solve(r, y @ q[:n])
    print(f"mean squared difference: {np.mean((model(x) - exact) ** 2):.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["bare", "reference", "resume", "scaling", "sieve_precision"]:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](scratch)
