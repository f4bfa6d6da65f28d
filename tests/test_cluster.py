"""A Dask cluster computes what the caller would, or the run is refused."""

import importlib
import os
import signal

import distributed
import jax
import numpy as np
import optax
import pytest

import dare
from dare.sweeps import cluster

pytestmark = pytest.mark.slow
OPTIONS = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    with distributed.Client(**OPTIONS, set_as_default=False) as client:
        yield client


def risks(problem, estimator, **options):
    return list(dare.sweep(problem, estimator, [64, 128], 3, **options).table["risk"])


def test_workers_run_a_reloaded_module_as_the_caller_has_it(client, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for slope in 1, 100:
        (tmp_path / "mine.py").write_text(f"def f(x): return {slope} * x[:, 0]\n")
        problem = dare.Regression(importlib.reload(importlib.import_module("mine")).f)
        seen.append(risks(problem, "knn", client=client))
        assert seen[-1] == risks(problem, "knn")
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    ("setting", "value"), [(jax.enable_x64, True), (jax.threefry_partitionable, False)]
)
def test_workers_take_the_callers_settings_of_jax(client, setting, value):
    arguments = dare.Holder(1, 1), "sieve"
    with setting(value):
        local, remote = risks(*arguments), risks(*arguments, client=client)
    assert remote == local != risks(*arguments, client=client)


def test_a_worker_that_would_compute_something_else_is_refused(client, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOPE", "1.05")
    problem = dare.Regression(lambda x: float(os.environ.get("SLOPE", "1")) * x[:, 0])
    with pytest.raises(dare.InputError, match="a worker does not compute what this process does"):
        risks(problem, "knn", client=client, out=tmp_path)
    assert dare.load(tmp_path).table.empty


def test_the_run_records_the_workers_versions(tmp_path):
    def pretend():
        from dare.sweeps import settings

        settings._versions()["pandas"] = "the worker's"

    with distributed.Client(**OPTIONS, set_as_default=False) as client:
        client.run(pretend)
        risks(dare.Holder(1, 1), "knn", client=client, out=tmp_path)
    assert [each["versions"]["pandas"] for each in dare.load(tmp_path).machines] == ["the worker's"]


def fatal_at_128():
    caller = os.getpid()

    class Fatal:
        def fit(self, x, y):
            if len(x) == 128 and os.getpid() != caller:
                os.kill(os.getpid(), signal.SIGKILL)

        def predict(self, x):
            return np.zeros(len(x))

    return Fatal()


@pytest.mark.parametrize(
    ("restarts", "message"), [(True, "killed every worker"), (False, "every worker .* has gone")]
)
def test_killed_workers_end_with_a_message_and_a_run_that_resumes(
    tmp_path, monkeypatch, restarts, message
):
    estimator = fatal_at_128()
    allowed = {"allowed_failures": 0 if restarts else 3}
    with distributed.Client(**OPTIONS, scheduler_kwargs=allowed, set_as_default=False) as client:
        risks_at_64 = dare.sweep(dare.Holder(), estimator, [64], 3, client=client, out=tmp_path)
        if not restarts:
            monkeypatch.setattr(cluster, "GRACE", 1)
            # Despite its name, this only tells the nanny not to restart a worker that dies.
            client.cluster.workers[0].close_gracefully()
        with pytest.raises(dare.Stopped, match=message):
            risks(dare.Holder(), estimator, client=client, out=tmp_path)
    assert dare.load(tmp_path).table.equals(risks_at_64.table)
    assert risks(dare.Holder(), estimator, out=tmp_path) == risks(dare.Holder(), estimator)


def test_rounds_run_on_a_cluster_as_they_do_here(client):
    arguments = dare.Holder(1, 1), "sieve", [64, 256, 1024]
    there = dare.sweep(*arguments, precision=0.15, client=client).table
    assert there["replicate"].max() > 4
    assert there.equals(dare.sweep(*arguments, precision=0.15).table)


def test_a_worker_compiles_a_users_optimiser_once_for_all_tasks_and_rounds():
    def count_compilations():
        import dare

        def listen(event, duration, fun_name="", **_):
            if event.endswith("backend_compile_duration"):
                dare.compiled_here.append(fun_name)

        dare.compiled_here = []
        jax.monitoring.register_event_duration_secs_listener(listen)

    net = dare.MLP(width=8, steps=20, optimizer=optax.adam(1e-2), activation=lambda v: v * (v > 0))
    options = OPTIONS | {"n_workers": 2, "threads_per_worker": 2}
    with distributed.Client(**options, set_as_default=False) as client:
        client.run(count_compilations)
        result = dare.sweep(
            dare.Holder(), net, [64, 128, 256], precision=0.01, budget=12, client=client
        )
        compiled = client.run(lambda: dare.compiled_here.count("jit(traced)"))
    assert result.table["replicate"].max() > 4
    assert list(compiled.values()) == [1, 1]


def test_workers_with_a_gpu_get_batches_from_a_caller_without_one():
    def have_a_gpu():
        from dare.runtime import devices
        from dare.sweeps import execute

        def counted(estimator, jobs, run_batch=execute.run_batch):
            dare.batches_here.append(len(jobs))
            return run_batch(estimator, jobs)

        devices._examined = lambda *_: devices.Hardware("gpu", "L4", "8.9", 1, 2**32)
        execute.run_batch, dare.batches_here = counted, []

    with distributed.Client(**OPTIONS, set_as_default=False) as client:
        client.run(have_a_gpu)
        result = dare.sweep(dare.Holder(), dare.MLP(steps=20), [64, 128], 3, client=client)
        assert list(client.run(lambda: dare.batches_here).values()) == [[6]]
    assert [each["device"] for each in result.machines] == ["1 × L4"]
