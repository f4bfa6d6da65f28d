"""The acceptance of dare on a GPU or a TPU. It ends within ten minutes, and writes one table.

    python experiments/accelerator.py            # or: make accelerator
    python experiments/accelerator.py --small    # a rehearsal, which also runs on a CPU

cold   The ten cases of `atlas` with the default MLP, as one command with nothing compiled. Each
       slope must lie within the interval that the stored table, from a CPU, has for the same data.
warm   The same sweep in Python, for the second time in one process.
work   Equal work beside the peers, as in `benchmark.py`.
risk   Equal risk beside a tuned network in plain vmap, likewise.

Each part has a process and a time limit of its own. If one fails, the table says so and the rest go
on. The targets for speed are set for an H100, and are shown for every device.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import dare

HERE = Path(__file__).resolve().parent
ATLAS = HERE / "specs" / "atlas.toml"
LIMITS = {"device": 30, "cold": 170, "warm": 90, "work": 150, "risk": 140}
"""Seconds for each part. What one leaves over goes to the next."""
SMALL = {"n_max": 1024, "replicates": 4}
COLUMNS = ["part", "case", "measure", "value", "target", "met"]


def row(case, measure, value, *, least=None, most=None):
    bounds = [
        f"{sign} {each:.3g}" for sign, each in (("≥", least), ("≤", most)) if each is not None
    ]
    met = (least is None or value >= least) and (most is None or value <= most)
    verdict = {"target": " and ".join(bounds), "met": "yes" if met else "no"} if bounds else {}
    return {"case": case, "measure": measure, "value": f"{value:.3g}"} | verdict


def device(small):
    import jax

    from dare.runtime import devices

    found = {"case": f"JAX {jax.__version__}", "measure": "device", "value": devices.describe()}
    yield found | {"target": "a GPU or TPU", "met": "yes" if small or devices.batching() else "no"}


def cold(small):
    """This process leaves the device alone, because a TPU serves only one."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items() if small]
    with tempfile.TemporaryDirectory() as folder:
        line = ["sweep", ATLAS, "--estimator=mlp", "--no-diagnose", f"--out={folder}/run", *flags]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "dare", *line], stdout=sys.stderr, check=True)
        yield row("ten cases", "seconds, cold", time.perf_counter() - start, most=30)
        table = dare.load(f"{folder}/run").table
    yield row("ten cases", "fits that are not ok", (table["status"] != "ok").sum(), most=0)
    for path, count in table["path"].value_counts().items():
        yield row("ten cases", f"fits on the path {path}", count)
    cells = table[["problem", "estimator", "n", "replicate"]]
    stored = pd.read_csv(HERE / "results" / "atlas.csv").merge(cells)
    for problem, rows in table.groupby("problem", sort=False):
        low, high = dare.fit_rate(stored[stored["problem"] == problem]).interval
        yield row(problem, "slope", dare.fit_rate(rows).slope, least=low, most=high)


def warm(small):
    from dare.reading.spec import Spec
    from dare.results import sweeps
    from dare.runtime.cache import keep_compiled_code

    keep_compiled_code()
    spec = Spec.read(ATLAS, "regression")
    spec.override(SMALL if small else {}, {}, ["mlp"], [], [])
    for measure, most in ("seconds, with compiled code kept", None), ("seconds, warm", 5):
        start = time.perf_counter()
        sweeps.run(spec.experiment(), progress=False)
        yield row("ten cases", measure, time.perf_counter() - start, most=most)


def work(small):
    import benchmark

    targets = {"dare": 15, "dare, portable": 1.5}
    for shape in (2, 3, 64), (2, 3, 32):
        times = benchmark.equal_work([shape], *((8, 50) if small else (1056, 2000)), all_peers=True)
        table = benchmark.with_speed_ups(pd.DataFrame(times))
        has_kernel = "dare, portable" in set(table["program"])
        for each in table.to_dict("records"):
            least = targets.get(each["program"] if has_kernel else f"{each['program']}, portable")
            measure = f"{each['program']} ({each['warm']:.3g} s): speed over plain vmap"
            yield row(each["case"], measure, each["warm speed-up"], least=least)


def risk(small):
    import benchmark

    replicates, sizes = (2, [256, 512]) if small else (16, [2**8, 2**12, 2**16])
    estimators = {name: benchmark.ESTIMATORS[name] for name in ("mlp", "sieve")}
    for case in (1, 2), (0.5, 1):
        times = benchmark.equal_risk([case], replicates, sizes, estimators)
        for each in benchmark.with_speed_ups(pd.DataFrame(times))[1:].to_dict("records"):
            name = each["program"]
            yield row(
                each["case"], f"{name}: speed over plain vmap", each["warm speed-up"], least=10
            )
            yield row(each["case"], f"{name}: risk over plain vmap's", each["loss"], most=1.05)


PARTS = {part.__name__: part for part in (device, cold, warm, work, risk)}


def run_apart(name, small, deadline, folder):
    """The rows that a part has given when it ends or its time is up."""
    results, log = folder / f"{name}.jsonl", folder / f"{name}.log"
    results.touch()
    line = [sys.executable, __file__, "--part", name, "--out", results, *["--small"] * small]
    # The parts share a new cache, and the peers need their share of the device's memory.
    environment = os.environ | {
        "XDG_CACHE_HOME": str(folder),
        "JAX_COMPILATION_CACHE_DIR": "",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with log.open("w") as file:
        process = subprocess.Popen(line, env=environment, stderr=file, start_new_session=True)
    try:
        code = process.wait(deadline - time.monotonic())
        last_line = log.read_text().strip().rpartition("\n")[2]
        failure = code and f"it ended with status {code}: {last_line[:200]}"
    except subprocess.TimeoutExpired:
        failure = "it ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    rows = [json.loads(each) for each in results.read_text().splitlines()]
    if failure:
        print(log.read_text()[-2000:], file=sys.stderr)
        rows.append({"measure": failure, "met": "no"})
    return [each | {"part": name} for each in rows]


def accept(small, out):
    rows, deadline = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        for name, seconds in LIMITS.items():
            print(f"Running the part {name}", file=sys.stderr)
            deadline += seconds
            rows += run_apart(name, small, deadline, Path(folder))
            if rows[0]["met"] == "no":
                break  # Without a device there is nothing to accept.
    table = pd.DataFrame(rows, columns=COLUMNS).fillna("")
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(out, index=False)
    print(table.to_string(index=False), f"\nTable: {out}", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/accelerator.csv"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        with options.out.open("w") as file:
            for each in PARTS[options.part](options.small):
                print(json.dumps(each), file=file, flush=True)
    else:
        accept(options.small, options.out)
