"""Replicates are added until an interval is narrow enough."""

import dataclasses
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dare
from dare.rates.precision import Precision
from dare.sweeps import engine
from dare.sweeps.plan import Cell, Experiment

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
import verdicts

SIZES = [64, 128, 256, 512, 1024]


def sweep(problem=None, **options):
    return dare.sweep(problem or dare.Holder(1, 2), dare.Sieve(), SIZES, **options)


@pytest.fixture(scope="module")
def whole():
    return sweep(precision=0.04)


def test_it_reaches_the_width_with_most_replicates_where_they_are_cheap_and_noisy(whole):
    rate = whole.rate()
    assert 0.02 < rate.stretches[0].half_width <= 0.04
    assert rate.tail.half_width <= 0.08
    assert rate.replicates[0] > 1.5 * rate.replicates[3]
    assert (whole.missing, "not reached" in str(whole)) == (0, False)
    assert ", ".join(map(str, rate.replicates)) in whole.methods()


def test_its_rows_are_those_of_a_plain_sweep(whole):
    first = whole.table[whole.table["replicate"] < 5].reset_index(drop=True)
    pd.testing.assert_frame_equal(first, sweep(replicates=5).table)


def test_the_theory_does_not_move_the_stopping(whole):
    assert sweep(dare.Holder(1, 2, theory=-0.9), precision=0.04).table.equals(whole.table)


def test_an_interrupted_run_resumes_to_the_same_table(whole, tmp_path, monkeypatch):
    compute, rounds = engine._compute, []

    def interrupted(tasks, *arguments):
        rounds.append(compute(tasks[:: 1 + len(rounds)], *arguments))
        if len(rounds) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(dare.Interrupted):
        patch.setattr(engine, "_compute", interrupted)
        sweep(precision=0.04, out=tmp_path)
    assert "±0.04 was not reached" in str(dare.load(tmp_path))
    assert sweep(precision=0.04, out=tmp_path).table.equals(whole.table)
    assert dare.load(tmp_path).table.equals(whole.table)


def test_the_budget_stops_it_and_says_so():
    result = sweep(precision=0.001, budget=10)
    costs = np.array([dare.Sieve().cost(n, 2, dare.Hints(1, 2)) for n in SIZES])
    assert 8 < costs @ result.rate().replicates / costs.sum() <= 10
    assert "budget of 10 replicates ran out" in str(result)


def test_curves_with_unequal_replicates_can_be_compared():
    result = dare.sweep(dare.Holder(1, 2), ["sieve", "knn"], SIZES[:3], precision=0.15)
    expected = result.rate("sieve").slope - result.rate("knn").slope
    assert result.compare("sieve", "knn").difference == pytest.approx(expected)


def test_later_rounds_reuse_the_batch_size_of_the_first(pretend):
    pretend()
    experiment, compiled = Experiment.of(dare.Holder(), "mlp", SIZES, None, 0, 0.02), {}
    later = [Cell(*experiment.cells()[0].curve, 64, replicate) for replicate in range(4, 11)]
    tasks = [
        task
        for cells in (experiment.cells(), later)
        for task in experiment.tasks(cells, 2, compiled)
    ]
    assert len({len(task.cells) + task.repeats for task in tasks}) == 1


def test_replicates_that_rise_and_fall_together_stay_nearly_equal():
    rng = np.random.default_rng(0)
    risks = np.exp(0.5 * verdicts.shocks(rng, 500, shared=0.97)) / np.sqrt(verdicts.SIZES)
    rate = verdicts.to_precision(risks, Precision(0.01), np.sqrt(verdicts.SIZES))
    assert max(rate.replicates) < 2 * min(rate.replicates)
    assert dataclasses.replace(rate, theory=-0.5).verdict == "matches"


def test_risks_that_move_as_one_keep_their_exact_slope():
    risks = np.random.default_rng(1).lognormal(size=(500, 1)) / np.sqrt(verdicts.SIZES)
    rate = verdicts.to_precision(risks, Precision(0.02), np.sqrt(verdicts.SIZES))
    assert (len(set(rate.replicates)), rate.interval) == (1, pytest.approx((-0.5, -0.5)))


@pytest.mark.slow
@pytest.mark.parametrize(("head", "tail"), [(0, 0), (-0.05, 0.1)])
def test_the_whole_procedure_covers_and_rarely_matches_a_wrong_tail(head, tail):
    runs = 800
    shares = verdicts.one_scenario(
        np.random.default_rng(41), runs, "like the bare sweep", head, tail
    )
    three_errors = 3 * np.sqrt(95 * 5 / runs)
    assert abs(shares["judged covers"] - 95) < three_errors
    assert shares["matches"] < 3 if tail else shares["matches"] > 95
