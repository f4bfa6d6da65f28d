"""What dare does on accelerators and within a job's limits, as far as a CPU can show it."""

import collections
import errno
import fcntl
import importlib.metadata
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import dare
from dare.adaptation import ascent, joint
from dare.catalogue import METHODS
from dare.core.data import Data, Keys
from dare.core.hints import Hints
from dare.core.trees import signature
from dare.estimators import compiled, sieve
from dare.fitting.batches import Job, run_batch
from dare.networks import fused
from dare.networks.fused import verdicts
from dare.networks.initialisation import spread_network
from dare.reading.spec import Spec
from dare.runtime import allowance, cache, devices, reservations
from dare.sweeps import plan

KEY = jax.random.key(0)
PLATFORMS = {"A100": "cuda", "TPU": "tpu"}


# The kernel's check.


@pytest.fixture
def check_that(monkeypatch, pretend):
    """Puts a line of Python in the place of the check, on an H100."""

    def replace(code):
        monkeypatch.setattr(verdicts, "COMMAND", (sys.executable, "-c", code))

    pretend("H100")
    monkeypatch.setattr(verdicts, "_verdicts", {})
    return replace


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("import time; time.sleep(600)", "did not end within 2 s"),
    ],
)
def test_a_check_that_crashes_or_hangs_leaves_a_finished_sweep(
    check_that, monkeypatch, code, reason
):
    check_that(code)
    monkeypatch.setattr(verdicts, "TIME_LIMIT", 2)
    table = dare.sweep(dare.Holder(), dare.MLP(steps=60), [64, 128], 2).table
    assert set(table["status"]) == {"ok"}
    assert set(table["path"]) == {f"xla, because the kernel's check {reason}"}


@pytest.mark.slow
def test_the_real_check_never_passes_on_the_cpu(pretend, monkeypatch):
    pretend("H100")
    monkeypatch.setattr(verdicts, "_verdicts", {})
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert "check failed: RuntimeError" in fused.unavailable(fused.Adam(), 2, (8, 8), 128)


def test_a_verdict_is_kept_but_a_lack_of_memory_is_not(check_that, monkeypatch):
    def reason(width=64):
        return fused.unavailable(fused.Adam(), 1, (width, width), 128)

    monkeypatch.setattr(verdicts, "RETRY_AFTER", 0)
    check_that("raise SystemExit('JaxRuntimeError: RESOURCE_EXHAUSTED: no room')")
    assert reason() == "the kernel's check ran out of memory"
    check_that("print('null')")
    assert reason() is None
    check_that("raise SystemExit('RuntimeError: no ptxas')")
    assert reason(width=48) is None
    assert reason(width=32).endswith("RuntimeError: no ptxas")
    check_that("print('null')")
    assert reason(width=32).endswith("RuntimeError: no ptxas")


def test_backend_turns_the_kernel_off_or_insists_on_it(check_that, pretend):
    def path(backend):
        return dare.MLP(backend=backend).program(256, 2, Hints(1, 2)).candidates[0].stepper.path

    check_that("print('null')")
    assert [path(each) for each in ("xla", "auto", "fused")] == ["xla", "fused", "fused"]
    *_, (exact, stepper) = dare.MLP().program(256, 2, Hints(1, 2)).candidates
    assert exact.relative_risk.high < 1e-4
    assert "too precise" in stepper.path
    pretend("A100")
    assert path("auto") == "xla, because the kernel needs a Hopper GPU, not A100"
    with pytest.raises(dare.Stopped, match="backend is 'fused', but the kernel needs a Hopper"):
        dare.sweep(dare.Holder(), dare.MLP(backend="fused"), [64], 1)
    with pytest.raises(dare.InputError, match="backend"):
        dare.MLP(backend="cuda")


# Programs.


def traced(function, *arguments):
    arrays, others = eqx.partition(arguments, eqx.is_array)
    return jax.jit(lambda a: eqx.filter(function(*eqx.combine(a, others)), eqx.is_array)).trace(
        arrays
    )


@pytest.fixture
def programs(monkeypatch):
    """Lists what dare would compile, and runs nothing. Every result is made of ones."""
    found = {}

    def ones(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.split(KEY, leaf.shape)
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape)

    def compile_nothing(estimator, function, n, hints):
        def call(*arguments):
            # They are traced again later, outside the caller's setting of precision.
            in_context = jax.default_matmul_precision(jax.default_matmul_precision.value)(function)
            found[function, signature(arguments)] = in_context, *arguments
            return jax.tree.map(ones, eqx.filter_eval_shape(function, *arguments))

        return call

    monkeypatch.setattr(compiled.JaxEstimator, "compile", compile_nothing)
    return found


def jobs_of(task):
    def job(cell):
        x = np.zeros((cell.n, task.problems[cell.problem].inputs), "f")
        return Job(KEY, Data(x, x[:, 0]), task.hints(cell.problem), [x[:8]])

    jobs = list(map(job, task.cells))
    return jobs + jobs[-1:] * task.repeats


def test_the_ten_cases_compile_three_programs_that_train_on_an_h100(
    compile_for_h100, pretend, programs, monkeypatch
):
    pretend("H100", memory=30e9)
    monkeypatch.setattr(fused, "unavailable", lambda *_: None)
    spec = Spec.read(Path(__file__).parents[1] / "experiments/specs/atlas.toml")
    spec.override({}, {}, ["mlp"], [], [])
    experiment, covered = spec.experiment(), []
    for task in experiment.tasks(experiment.cells(), 16):
        covered += task.cells
        run_batch(task.estimator, jobs_of(task))
    assert sorted(covered) == sorted(experiment.cells())
    jax.clear_caches()
    start = time.process_time()
    texts = [compile_for_h100(*each).as_text() for each in programs.values()]
    print(f"{len(texts)} programs in {time.process_time() - start:.0f} s of CPU time")
    # They are for two layers, for three, and for the pilots that seek directions.
    assert sum("mosaic_gpu" in text for text in texts) == 3
    assert len(texts) == 7


def test_padding_leaves_a_networks_start_as_it_is():
    x = np.random.default_rng(0).normal(size=(3, 512)).astype("f")
    start = jax.jit(spread_network, static_argnums=2)
    plain = start(KEY, x, (12, 12), 0.0)
    padded = start(KEY, np.pad(x, ((0, 5), (0, 0))), (16, 16), 0.0, used=np.array([3, 12, 12]))
    for small, large in zip(*map(jax.tree.leaves, (plain, padded)), strict=True):
        spare = [(0, b - a) for a, b in zip(small.shape, large.shape, strict=True)]
        np.testing.assert_allclose(large, np.pad(small, spare), atol=1e-5)


@pytest.mark.slow
def test_a_batch_trains_a_wider_network_for_the_fits_that_choose_it(pretend, monkeypatch):
    monkeypatch.setattr("dare.training.defaults.widths", lambda n: (4, 64))
    problems = [dare.Holder(2, 1, noise=10), dare.Holder(0.5, 2, noise=0.1)]
    arguments = problems, dare.MLP(steps=40, depth=2, networks=1), [512], 2
    alone = dare.sweep(*arguments).table
    pretend()
    together = dare.sweep(*arguments).table
    assert list(together["width"]) == list(alone["width"]) == [4, 4, 64, 64]
    np.testing.assert_allclose(together["risk"][:2], alone["risk"][:2], rtol=0.01)


@pytest.mark.slow
def test_precise_data_train_without_rounding(pretend):
    problems = [dare.Holder(2, 1, noise=noise) for noise in (1, 1e-4)]
    arguments = problems, dare.MLP(width=16, steps=100), [2048], 1
    exact = dare.sweep(*arguments).table["risk"]
    pretend("L4")
    noisy, precise = abs(dare.sweep(*arguments).table["risk"] / exact - 1)
    assert precise < 1e-3 < noisy < 0.3


NETWORKS = {
    "mlp": dare.MLP(),
    "directions": dare.MLP(bottleneck=1, loss="huber", activation="gelu"),
    "plain": dare.MLP(plain=True, validation=0),
    "composite": dare.Composite(),
    "neural": dare.Neural(lambda key, dim: eqx.nn.MLP(dim, "scalar", 8, 2, key=key)),
}


@pytest.mark.slow
@pytest.mark.parametrize("device", PLATFORMS)
@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_lowers_for_accelerators(pretend, programs, name, device):
    pretend(device)
    experiment = plan.Experiment.of(dare.Holder(1, 3), NETWORKS[name], [256], 2, 0)
    [task] = experiment.tasks(experiment.cells(), 1)
    run_batch(task.estimator, jobs_of(task))
    lowered = [
        traced(*each).lower(lowering_platforms=(PLATFORMS[device],)) for each in programs.values()
    ]
    text = "".join(each.as_text() for each in lowered)
    # Only the CPU's branches hold barriers, and only dense networks on scaled data may round.
    assert "optimization_barrier" not in text
    assert "[DEFAULT, DEFAULT]" not in text
    assert ("[HIGH, HIGH]" in text) == (name not in ("plain", "neural"))


@pytest.mark.slow
@pytest.mark.parametrize("device", PLATFORMS)
@pytest.mark.parametrize("estimator", [dare.SparseNetwork(), dare.Sieve()], ids=["sparse", "sieve"])
def test_networks_that_are_not_batched_lower_too(pretend, estimator, device):
    pretend(device)
    x = np.zeros((256, 2), "f")
    # The sieve is solved on the host, so its model is all that a device runs.
    solved = dare.train(estimator, KEY, x, x[:, 0]) if estimator.kind == "sieve" else None
    fit = jax.jit(lambda key, x: (solved or dare.train(estimator, key, x, x[:, 0]))(x))
    text = fit.trace(KEY, x).lower(lowering_platforms=(PLATFORMS[device],)).as_text()
    assert "[HIGHEST, HIGHEST]" in text


@pytest.mark.slow
def test_every_adaptation_method_lowers_for_accelerators(pretend, monkeypatch):
    """Every program that they compile is also lowered for a GPU and a TPU."""
    lowered = collections.Counter()

    def watch(module, name):
        function = getattr(module, name)

        def call(*arguments):
            for platform in PLATFORMS.values():
                text = traced(function, *arguments).lower(lowering_platforms=(platform,)).as_text()
                assert "[DEFAULT, DEFAULT]" not in text
            lowered[name] += 1
            return function(*arguments)

        monkeypatch.setattr(module, name, call)

    pretend()
    for module, name in WATCHED:
        watch(module, name)
    methods = [*METHODS, dare.adaptation.Discrepancy(form="adversarial", name="deep")]
    table = dare.adapt("translation", methods, [64], 1).table
    ascent.ascend(KEY, np.ones((8, 1)), np.zeros((8, 1)), 2.0, steps=2)
    assert "error" not in set(table["status"]), list(table["reason"])
    assert set(lowered) == {name for _, name in WATCHED}


WATCHED = (joint, "_train_together"), (ascent, "_ascend")


# Sharing out devices and memory.


def test_chunks_fit_memory_and_cover_every_fit(pretend):
    pretend(memory=2**32)
    assert [devices.chunk_size(2**30, fits) for fits in (1, 4, 5, 9)] == [1, 4, 3, 3]


def test_work_waits_until_a_device_has_room(pretend):
    pretend(memory=10)
    inside, most = [], []

    def work(need):
        with reservations.accelerator(need), reservations.accelerator(need):
            inside.append(need)
            time.sleep(0.02)
            most.append((sum(inside), len(inside)))
            inside.remove(need)

    threads = [threading.Thread(target=work, args=[need]) for need in (4, 4, 4, 6, 25, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(most) == 6
    assert all(total <= 10 or count == 1 for total, count in most)


SPREAD = """
import collections, json
import dare
from dare.runtime import devices
from dare.sweeps import execute, plan

devices._examined = lambda _, number: devices.Hardware("gpu", "L4", "8.9", number, 2**32)
plan.LARGEST_BATCH = 2
fits, run_batch = collections.Counter(), execute.run_batch

def counted(estimator, jobs):
    fits[devices.current().id] += len(jobs)
    return run_batch(estimator, jobs)

execute.run_batch = counted
pair = dare.JaxPair(lambda key, x, y: y.mean(), lambda mean, x: mean + 0 * x[:, 0])
dare.sweep(dare.Holder(), [pair, "sieve"], [256], 64)
print(json.dumps(list(fits.values())))
"""


@pytest.mark.slow
def test_batches_spread_evenly_over_four_devices():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    output = subprocess.check_output([sys.executable, "-c", SPREAD], env=environment)
    fits = json.loads(output)
    assert (len(fits), sum(fits)) == (4, 64)
    assert min(fits) >= 8


def test_the_kernels_tables_are_counted(pretend):
    pretend("H100")
    short, long, portable = (
        dare.MLP(**settings).device_memory(256, 2, Hints(1, 2))
        for settings in ({"steps": 100}, {"steps": 10**7}, {"steps": 10**7, "backend": "xla"})
    )
    assert long - short > 4 * 10**7 > short > portable


def test_only_a_long_sieve_goes_to_a_gpu_and_only_with_fast_float64(pretend):
    def places():
        cases = (256, 8), (2**16, 2), (2**16, 8)
        return [bool(dare.Sieve().device_memory(n, d, Hints(1, d))) for n, d in cases]

    assert places() == [False, False, False]
    for kind, wanted in ("L4", False), ("TPU", False), ("A100", True):
        pretend(kind)
        assert places() == [False, False, wanted]


def test_the_sieve_fits_alike_on_a_gpu(pretend, monkeypatch):
    draw, net = dare.Holder().draw(Keys(0, 0), 9000), dare.Sieve(width=64)
    here = net.estimate(KEY, draw.samples, Hints(1, 2)).model(draw.test.x)
    pretend("A100")
    monkeypatch.setattr(sieve, "WORTH_A_GPU", 0)
    there = net.estimate(KEY, draw.samples, Hints(1, 2)).model(draw.test.x)
    assert 0 < np.abs(there - here).max() < 1e-6


def test_users_functions_get_full_precision_beside_an_accelerator(pretend):
    seen = set()

    def noting(value):
        seen.add(jax.default_matmul_precision.value)
        return value

    problem = dare.Regression(
        lambda x: noting(x[:, 0]),
        design=lambda key, n: noting(jax.random.uniform(key, (n, 1))),
        response=lambda key, x, truth: noting(truth + jax.random.normal(key, truth.shape)),
        metrics={"mine": lambda prediction, truth: noting(jnp.abs(prediction - truth).mean())},
    )
    pretend()
    result = dare.sweep(problem, "knn", [32], 1)
    result.replay(n=32, replicate=0).plot()
    assert seen == {"highest"}


# The machine.


@pytest.mark.parametrize(
    ("membership", "files", "variables", "gigabytes"),
    [
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}, {}, 1),
        ("4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 2**31}, {}, 2),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "1024"}, 1),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_PER_TASK": "1"}, 2),
    ],
)
def test_memory_is_what_the_job_was_granted(
    tmp_path, monkeypatch, membership, files, variables, gigabytes
):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(allowance, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(allowance, "GROUPS", tmp_path)
    monkeypatch.setattr(allowance, "cores", allowance.cores.__wrapped__)
    assert allowance.memory.__wrapped__() == gigabytes * 2**30


def test_a_run_names_its_device_and_a_plugin_that_did_not_load(cli, monkeypatch):
    plugin = SimpleNamespace(dist=SimpleNamespace(name="jax-cuda13-pjrt"))
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])
    monkeypatch.setattr(devices, "_installed_plugins", devices._installed_plugins.__wrapped__)
    monkeypatch.setattr(type(jax.config), "jax_platforms", None)
    code, _, err = cli("sweep", "--estimator", "knn", "--n-max", 512, "--replicates", 2)
    assert code == 0
    assert "Warning: jax-cuda13-pjrt is installed, but JAX could not load it" in err
    assert f"0/4 fits on {allowance.cores()} CPU cores" in err


@pytest.mark.slow
def test_a_truncated_entry_of_the_cache_is_replaced(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    line = "sweep", "--estimator", "knn", "--n-max", 512, "--replicates", 2
    for _ in range(2):
        assert command(*line).returncode == 0
    entry = max(tmp_path.glob("dare/*-cache"), key=lambda path: path.stat().st_size)
    half = entry.read_bytes()[: entry.stat().st_size // 2]
    entry.write_bytes(half)
    assert "compilation cache" not in command(*line).stderr
    assert entry.stat().st_size > 1.5 * len(half)


def test_the_cache_keeps_its_latest_entries(tmp_path, monkeypatch):
    for age in range(5):
        (path := tmp_path / f"{age}-cache").write_bytes(bytes(10))
        os.utime(path, (1000 - age, 1000 - age))
    monkeypatch.setattr(cache, "MOST_BYTES", 25)
    cache._keep_the_latest(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-cache", "1-cache"]


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_takes_one_writer(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    for replicates in 1, 2:
        dare.sweep(dare.Holder(), "knn", [32], replicates, out=tmp_path)
    assert len(dare.load(tmp_path).table) == 2
    with pytest.raises(dare.InputError, match="shards need file locks"):
        dare.sweep(dare.Holder(), "knn", [32], 4, out=tmp_path, shard=(1, 2))


@pytest.mark.slow
def test_the_acceptance_goes_on_after_a_part_that_fails(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")
    accelerator = importlib.import_module("accelerator")
    # The limits add up, so that `cold` has no time at all and `work` has plenty.
    limits = {"device": 120, "cold": -120, "nonsense": 120, "work": 600}
    monkeypatch.setattr(accelerator, "LIMITS", limits)
    monkeypatch.delenv("JAX_NUMPY_RANK_PROMOTION")  # The peers broadcast, as most users do.
    accelerator.accept(True, tmp_path / "table.csv")
    parts = dict(list(pd.read_csv(tmp_path / "table.csv").groupby("part")))
    assert list(parts["cold"]["measure"]) == ["it ran out of time"]
    assert "invalid choice" in parts["nonsense"]["measure"].item()
    assert set(parts["work"]["case"]) == {"3×64, d=2", "3×32, d=2"}
