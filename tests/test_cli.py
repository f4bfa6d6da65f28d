import json
import signal
import subprocess
import sys

import pandas as pd
import pytest

import dare

SMALL = "--n-min", 64, "--n-max", 256, "--replicates", 3


def test_a_sweep_prints_json_alone_and_fills_its_folder(command, tmp_path):
    done = command("sweep", *SMALL, "--json", "--no-diagnose")
    records, folder = json.loads(done.stdout), tmp_path / "runs" / "sweep-001"
    assert [record["estimator"] for record in records] == ["mlp", "sieve"]
    assert {"slope", "interval", "theory", "verdict", "sizes", "mean_risk"} <= records[0].keys()
    assert "18/18 fits" in done.stderr
    means = pd.read_csv(folder / "risks.csv").groupby(["estimator", "n"])["risk"].mean()
    assert records[1]["mean_risk"] == pytest.approx(list(means["sieve"]))
    names = {"run.json", "rates.png", "rates.pdf", "slopes.md", "slopes.tex", "methods.txt"}
    assert names <= {path.name for path in folder.iterdir()}
    assert json.loads(command("fit", folder, "--json").stdout) == records
    again = json.loads(
        command("fit", folder / "risks.csv", "--beta", 1, "--dim", 2, "--json").stdout
    )
    for key in "interval", "predicted_slope", "verdict":
        assert [record[key] for record in again] == [record[key] for record in records]


@pytest.mark.slow
def test_each_bare_run_gets_a_new_folder_and_a_grid_gets_an_atlas(cli, tmp_path):
    for _ in range(2):
        code, out, _ = cli(
            "sweep", *SMALL, "--estimator", "knn", "--beta", 1, "--beta", 2, "--no-diagnose"
        )
    assert (code, out.count("knn on holder(beta=2, dim=2)") >= 2) == (0, True)
    assert (tmp_path / "runs" / "sweep-002" / "atlas.png").exists()


def test_a_slower_verdict_is_diagnosed(cli):
    _, out, _ = cli(
        "sweep",
        "--estimator",
        "sieve",
        "--set",
        "sieve.width=8",
        "--n-max",
        2048,
        "--replicates",
        8,
    )
    assert "slower" in out
    assert "Likely cause: capacity" in out


def test_adapt_prints_the_terms_and_any_column_can_be_fitted(cli, tmp_path):
    code, out, _ = cli("adapt", "--scenario", "translation", "--c-d", 3, *SMALL, "--out", "a")
    assert (code, "λ(ĝ)" in out, (tmp_path / "a" / "terms.png").exists()) == (0, True, True)
    records = json.loads(
        cli("fit", "a", "--risk-column", "joint_risk", "--json", "--plot", "l.png")[1]
    )
    assert records[2]["slope"] < -0.3
    assert "theorem3_gap is -" in cli("fit", "a", "--risk-column", "theorem3_gap")[2]


@pytest.mark.slow
def test_fits_are_drawn_where_they_can_be_and_odd_letters_get_one_warning(cli, tmp_path):
    named = "--estimator", "knn", "--set", "knn.name=提案"
    _, _, err = cli("sweep", *SMALL, *named, "--dim", 1, "--dim", 3, "--no-diagnose", "--out", "a")
    assert err.count("Warning: pdfLaTeX cannot print 提案") == 1
    code, _, err = cli("figures", "a", "--fits")
    assert (code, "is not drawn: a fit can be drawn for d = 1 or 2" in err) == (0, True)
    assert [path.name for path in tmp_path.glob("a/fit-*.png")] == ["fit-1.png"]


def test_a_dry_run_counts_and_writes_nothing(cli, tmp_path):
    plan = json.loads(cli("sweep", "--beta", 1, "--beta", 2, "--dry-run", "--json")[1])
    assert plan["fits"] == 2 * 2 * 7 * 4
    assert plan["most_seconds"] > plan["seconds"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --beta 0", "beta is 0"),
        ("sweep --n-min 512 --n-max 256", "twice n_min"),
        ("sweep --n-max 99999999", "past the limit"),
        ("sweep --estimator mpl", "Did you mean 'mlp'"),
        ("sweep --set mlp.width", "write it like"),
        ("sweep --shard 1/2", "needs --out"),
        ("sweep --shard 0/2 --out a", "count from 1/2"),
        ("sweep --precision 0", "precision is 0"),
        ("sweep --replicates 8 --budget 20", "give precision too"),
        ("sweep --precision 0.1 --shard 1/2 --out a", "cannot run in shards"),
        ("sweep missing.toml", "missing.toml"),
        ("adapt --c-d 0.5", "C_d is 0.5"),
        ("adapt --scenario miror", "Did you mean 'mirror'"),
        ("adapt --method dan", "Did you mean 'dann'"),
        ("fit missing.csv", "missing.csv"),
        ("fit . --beta 1", "both --beta and --dim"),
        ("fit .", "not a run"),
        ("figures", "in a checkout"),
    ],
)
def test_bad_input_ends_with_its_cause_and_writes_nothing(cli, tmp_path, arguments, message):
    code, out, err = cli(*arguments.split())
    assert (code, out) == (1, "")
    assert message in err
    assert not list(tmp_path.iterdir())


def test_help_and_fit_do_not_import_jax_and_importing_changes_no_setting():
    script = """
import sys, dare.cli, dare.cli.fit
assert "jax" not in sys.modules and "matplotlib" not in sys.modules
import jax, matplotlib, os, dare
def state(): return dict(jax.config.values), dict(os.environ), dict.copy(matplotlib.rcParams)
before = state()
[getattr(dare, name) for name in dare.__all__]
assert all(before[i].items() <= state()[i].items() for i in (0, 2))
assert not [key for key in state()[1].keys() - before[1].keys() if key.startswith(("XLA", "JAX"))]
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_a_fit_that_never_ends_does_not_keep_the_command_alive(command, tmp_path, signals):
    (tmp_path / "mine.py").write_text("""
import time, dare.cli.simulate
dare.cli.simulate.GRACE = 1
class Endless:
    def fit(self, x, y):
        print("fitting", flush=True)
        time.sleep(1000)
    def predict(self, x): pass
""")
    with command(
        "sweep", "--estimator", "mine:Endless", "--replicates", 16, "--out", "run", wait=False
    ) as process:
        process.stdout.readline()
        process.send_signal(signals[0])
        assert any("Waiting for the running fits" in line for line in process.stderr)
        for later in signals[1:]:
            process.send_signal(later)
        assert process.wait(30) == -signals[-1]
    assert dare.load(tmp_path / "run").missing == 112
