import errno
import json
import shutil
import signal
import time
from pathlib import Path

import distributed
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.svm import SVR

import dare
from dare.sweeps import engine, execute, store
from dare.sweeps.identity import describe

PROBLEM = dare.Holder(1, 1)
LINE = (
    "sweep",
    "--dim",
    1,
    "--estimator",
    "sieve",
    "--n-max",
    4096,
    "--replicates",
    100,
    "--out",
    "run",
)


def sweep(out=None, problem=PROBLEM, estimator="sieve", sizes=(64, 128), replicates=3, **options):
    return dare.sweep(problem, estimator, sizes, replicates, out=out, **options)


@pytest.fixture
def computed(monkeypatch):
    cells, run_task = [], execute.run_task
    monkeypatch.setattr(
        execute, "run_task", lambda task: cells.extend(task.cells) or run_task(task)
    )
    return cells


@pytest.fixture(scope="module")
def whole():
    return sweep(sizes=[256, 512, 1024, 2048, 4096], replicates=100).table


def wait_for_rows(folder, count):
    deadline = time.monotonic() + 90
    while len(store.read_journal(folder)[1]) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_only_what_is_new_is_computed(tmp_path, computed):
    first = sweep(tmp_path, estimator=dare.Sieve(width=20))
    assert sweep(tmp_path, estimator=dare.Sieve(width=20)).table.equals(first.table)
    assert len(computed) == 6
    more = sweep(
        tmp_path,
        estimator=[dare.Sieve(width=20), dare.Sieve(width=9)],
        sizes=[64, 128, 256],
        replicates=4,
    )
    assert len(computed) == len(set(computed)) == len(more.table) == 24
    assert len(sweep(tmp_path, estimator=dare.Sieve(width=20), replicates=1).table) == 2
    stored = pd.read_csv(tmp_path / "risks.csv")
    np.testing.assert_allclose(stored["risk"], more.table["risk"], rtol=1e-12)
    assert dare.load(tmp_path).table.equals(more.table)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "seed: stored 0, now 1"),
        ({"problem": dare.Holder(2, 1)}, "problem.beta: stored 1, now 2"),
        ({"estimator": dare.Sieve(width=5)}, "sieve.width: stored null, now 5"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(tmp_path, changes, message):
    sweep(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(dare.InputError, match=message):
        sweep(tmp_path, **changes)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def defined(source):
    namespace = {"np": np, "__name__": "notebook"}
    exec(source, namespace)
    return namespace["it"]


@pytest.mark.parametrize(
    "source",
    [
        "it = lambda x: {} * x",
        "K = {}\nit = lambda x: K * x",
        "A = np.full(3, {})\ndef g(x): return A\nit = lambda x: g(x)",
        "it = (lambda k: lambda x: k * x)({})",
        "import jax\nit = jax.jit(lambda x, k={}: k * x)",
        "class M:\n  def fit(self, x, y): return {}\nit = M()",
        "class M:\n  k = {}\nit = M()",
        "class M:\n  @staticmethod\n  def f(): return {}\nit = M()",
        "class M: pass\nit = M()\nit.k = {}",
    ],
)
def test_an_edit_changes_the_description_and_nothing_else_does(source):
    one, again, two = (json.dumps(describe(defined(source.format(k)))) for k in (1, 1, 2))
    assert one == again != two


@pytest.mark.parametrize(
    "source",
    [
        "LOG = []\ndef it(): LOG.append(1)",
        "N = 0\ndef it():\n  global N\n  N += 1",
        "C = {'n': 0}\ndef it(): C['n'] += 1",
        "C = {}\ndef it(): C['k'] = 1",
        "class M:\n  n = 0\n  def __call__(self): M.n += 1\nit = M()",
        "class M:\n  log = []\n  def __call__(self): type(self).log.append(1)\nit = M()",
    ],
)
def test_a_counter_or_a_cache_is_not_an_edit(source):
    function = defined(source)
    before = describe(function)
    function()
    assert describe(function) == before


def test_library_objects_are_described_by_their_settings():
    assert describe(optax.adam(1e-3)) == describe(optax.adam(1e-3)) != describe(optax.adam(2e-3))
    assert describe(SVR(C=1)) == describe(SVR(C=1).fit([[0], [1]], [0, 1])) != describe(SVR(C=2))


def test_an_edited_function_is_refused(tmp_path):
    sweep(tmp_path, dare.Regression(lambda x: x[:, 0]))
    with pytest.raises(dare.InputError, match="its code, or a value that it reads, has changed"):
        sweep(tmp_path, dare.Regression(lambda x: 2 * x[:, 0]))
    with pytest.raises(dare.InputError, match="does not store your own functions"):
        dare.load(tmp_path).replay(n=64)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "risks.csv").write_text("mine")
    with pytest.raises(dare.InputError, match="other files"):
        sweep(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["risks.csv"]


def test_a_full_disk_and_a_torn_line_leave_a_readable_run(tmp_path, monkeypatch):
    calls = iter(range(100))

    def fsync(_):
        if next(calls) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(store.os, "fsync", fsync)
        sweep(tmp_path)
    [journal] = tmp_path.glob("journal/*")
    journal.write_bytes(journal.read_bytes() + b'[{"problem": "hol')
    assert 0 < dare.load(tmp_path).missing < 6
    assert sweep(tmp_path).table.equals(sweep().table)


@pytest.mark.parametrize("notebook", [False, True])
def test_an_interrupt_keeps_the_finished_fits(monkeypatch, notebook):
    def two_tasks(tasks):
        yield from map(execute.run_task, tasks[:2])
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "run_locally", two_tasks)
    monkeypatch.setattr(engine, "in_notebook", lambda: notebook)
    if notebook:
        result = sweep()
    else:
        with pytest.raises(dare.Interrupted) as stop:
            sweep()
        result = stop.value.result
    assert (len(result.table), result.missing) == (4, 2)
    assert "Unfinished: 2 fits" in str(result)


def test_stopped_killed_and_raced_runs_end_with_the_same_risks(command, tmp_path, whole):
    for stop, rows, code in (signal.SIGKILL, 20, -signal.SIGKILL), (signal.SIGTERM, 100, 130):
        with command(*LINE, wait=False) as process:
            wait_for_rows(tmp_path / "run", rows)
            process.send_signal(stop)
            assert process.wait() == code
        assert dare.load(tmp_path / "run").missing > 0
    with command(*LINE, wait=False) as first, command(*LINE, wait=False) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert dare.load(tmp_path / "run").table.equals(whole)


def test_shards_add_up_to_the_run(tmp_path, computed):
    for index in 2, 3, 1:
        sweep(tmp_path, replicates=5, shard=(index, 3))
    assert len(computed) == 10
    assert dare.load(tmp_path).table.equals(sweep(replicates=5).table)


def test_a_cluster_that_loses_a_worker_loses_no_row(tmp_path, whole):
    from concurrent.futures import ThreadPoolExecutor
    from os import getpid, kill

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(**options) as cluster,
        cluster.get_client() as client,
        ThreadPoolExecutor() as pool,
    ):
        victim = next(iter(client.run(getpid).values()))
        sizes, address = whole["n"].unique(), cluster.scheduler_address
        running = pool.submit(sweep, tmp_path, sizes=sizes, replicates=100, client=address)
        wait_for_rows(tmp_path, 50)
        kill(victim, signal.SIGKILL)
        assert not running.done()
        assert running.result(120).table.equals(whole)
    assert len(store.read_journal(tmp_path)[1]) == len(whole)


def test_a_run_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", tmp_path / "run")
    result, saved = dare.load(folder), pd.read_csv(folder / "risks.csv")
    pd.testing.assert_frame_equal(
        result.table.drop(columns="reason"), saved.drop(columns="reason"), check_dtype=False
    )
    assert (result.missing, result.rate("mlp").theory, len(saved)) == (0, -0.5, 12)
    assert result.machines[0]["versions"]["dare"] == "0.1.0"
    (folder / "run.json").write_text('{"format": 99}')
    with pytest.raises(dare.InputError, match="upgrade dare"):
        dare.load(folder)


def test_a_loaded_run_replays(tmp_path):
    risk = sweep(tmp_path).table["risk"].iloc[-1]
    assert dare.load(tmp_path).replay(n=128, replicate=2).row["risk"] == risk
