"""The networks' risk over the reference at each n.

    python experiments/networks.py plain large blind composite

plain      Eight cases of the atlas and four others, n = 2⁸ to 2¹⁶.
large      Four cases on to n = 2²⁰.
blind      `Blind(MLP())` over the told network.
composite  `Composite` on nonlinear, folded and additive targets.
"""

import argparse
import sys

import numpy as np

import dare

ATLAS = (0.5, 1), (1, 1), (2, 1), (0.5, 2), (1, 2), (2, 2), (1, 3), (2, 3)
UNSEEN = (0.8, 1), (1.5, 2), (3, 2), (1.5, 4)
LARGE = (1, 1), (2, 1), (1, 2), (2, 2)


def powers(first, last, step=1):
    return [2**k for k in range(first, last + 1, step)]


def run(problems, estimators, sizes, replicates):
    table = dare.sweep(problems, estimators, sizes, replicates, OPTIONS.seed, progress=False).table
    if len(flawed := table[table["status"] != "ok"]):
        print(flawed.groupby(["problem", "estimator", "n", "status"]).size(), file=sys.stderr)
    return table


def means(table, column="risk"):
    return table.groupby(["problem", "estimator", "n"], sort=False)[column].mean().unstack()


def upper_slopes(curves):
    upper = curves.iloc[:, -5:]
    return np.polyfit(np.log(upper.columns.astype(float)), np.log(upper.T), 1)[0]


def over_the_reference(table):
    risks, references = means(table), means(table, "reference")
    ratios = (risks / references).round(2)
    ratios["upper slope"] = upper_slopes(risks).round(3)
    ratios["less the reference's"] = upper_slopes(risks / references).round(3)
    print(ratios.to_string(), flush=True)


def plain():
    # On a line one risk varies most, and costs least.
    for on_a_line, replicates in (True, 32), (False, 8):
        problems = [dare.Holder(*case) for case in ATLAS + UNSEEN if (case[1] == 1) == on_a_line]
        over_the_reference(run(problems, ["mlp", "sieve"], powers(8, 16), replicates))


def large():
    for dim, replicates in (1, 16), (2, 6):
        problems = [dare.Holder(*case) for case in LARGE if case[1] == dim]
        over_the_reference(run(problems, ["mlp", "sieve"], powers(16, 20), replicates))


def blind():
    cases = (0.5, 1), (2, 1), (1, 2), (2, 2), (2, 3), (1, 8, 2), (2, 8, 2), (1.5, 6, 1)
    estimators = [dare.MLP(name="told"), dare.Blind(dare.MLP(), name="blind")]
    risks = means(run([dare.Holder(*case) for case in cases], estimators, powers(8, 16, 2), 12))
    print((risks.xs("blind", level=1) / risks.xs("told", level=1)).round(2).to_string(), flush=True)


def composite():
    def network(beta, dim, feature_dim=1):
        return dare.Holder(beta, dim, feature_dim, features="network")

    problems = [network(beta, dim) for dim in (6, 10) for beta in (1, 2)]
    table = run(problems, "composite", [2**15], 16)
    table["ratio"] = table["risk"] / table["reference"]
    table["stuck"], table["right d_g"] = table["status"] == "stuck", table["feature_dim"] == 1
    summary = {"ratio": ["mean", "max"], "stuck": "sum", "right d_g": "sum"}
    print(table.groupby("problem").agg(summary).round(2).to_string(), flush=True)
    problems = [network(1, 6), network(2, 6), network(1, 6, 2), network(2, 6, 2)]
    over_the_reference(run(problems, "composite", powers(12, 18, 2), 3))
    over_the_reference(
        run([dare.Holder(1, 8, 2), dare.Holder(2, 8, 2)], "composite", powers(12, 16), 4)
    )
    risks = means(run(dare.Additive(1, 4), ["composite", "mlp"], powers(8, 16, 2), 4))
    print(risks.assign(slope=upper_slopes(risks)).to_string(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seed", type=int, default=2043)
    OPTIONS = parser.parse_args()
    for part in OPTIONS.parts:
        print(f"\n{part}", flush=True)
        globals()[part]()
