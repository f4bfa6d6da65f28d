"""The sentences of a methods paragraph that say what the data chose for the built-in networks."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from dare.core.statuses import MEASURED
from dare.rates.run import Run

TRAINED = "dare.MLP", "dare.Neural", "dare.Composite"


def range_of(values: pd.Series, digits: int = 6) -> str:
    """One value, or the two ends of a column."""
    ends = values.iloc[0], values.iloc[-1]
    if pd.api.types.is_numeric_dtype(values):
        ends = f"{values.min():.{digits}g}", f"{values.max():.{digits}g}"
    return str(ends[0]) if ends[0] == ends[1] else f"{ends[0]} to {ends[1]}"


def by_size(rows: pd.DataFrame, column: str, digits: int = 6) -> str:
    """A column's value or range at each size in turn, or once if it is the same throughout."""
    ranges = [range_of(values, digits) for _, values in rows[column].dropna().groupby(rows["n"])]
    return ranges[0] if len(set(ranges)) == 1 else ", ".join(ranges)


def how_they_were_fitted(run: Run) -> list[str]:
    """A few sentences for each trained network, and one for a sieve with a lattice."""
    sentences = []
    for name, settings in run.settings["estimators"].items():
        rows = run.table[(run.table["estimator"] == name) & run.table["status"].isin(MEASURED)]
        rows = rows.dropna(axis=1, how="all")
        if settings["class"] in TRAINED and "grouped" in settings and "steps" in rows:
            sentences += [
                *_inputs(name, rows),
                _training(name, settings, rows),
                *_groups(name, rows),
            ]
        if "lattice_nodes" in rows and (fine := rows[rows["lattice_nodes"] > 0]).size:
            sentences.append(
                f"From n = {fine['n'].min()} on, {name} was piecewise linear on a lattice of "
                f"{range_of(fine['lattice_nodes'])} nodes, with a penalty chosen by generalised "
                "cross-validation."
            )
    return sentences


def _inputs(name: str, rows: pd.DataFrame) -> list[str]:
    if "feature_dim" in rows:
        additive = int(rows["additive"].astype(float).sum())
        return [
            f"For {name}, small networks f∘g were first trained from several starts, and g was kept, "
            f"with {range_of(rows['feature_dim'])} outputs. In {additive} of {len(rows)} fits an "
            "additive spline took its place. What follows is about the f that was then fitted."
        ]
    if "bottleneck" in rows:
        return [
            f"For {name}, short pilot runs first chose {range_of(rows['bottleneck'].dropna())} "
            "linear directions of x as the inputs."
        ]
    return []


def _training(name: str, settings: Mapping[str, Any], rows: pd.DataFrame) -> str:
    what = "one network"
    if "networks" in rows and rows["networks"].max() > 1:
        what = f"the mean of {range_of(rows['networks'])} networks"
    if "width" in rows and "depth" in rows:
        what += f" with {range_of(rows['depth'])} hidden layers of width {range_of(rows['width'])}"
    optimiser = "that optimiser"
    if "learning_rate" in rows:
        optimiser = f"AdamW, at a peak rate of {range_of(rows['learning_rate'], 2)}"
    stopping = "The last step was kept."
    if settings["validation"]:
        stopping = "The stopping time was chosen on held-out rows, another fold for each network"
        stopping += "." if settings["optimizer"] else ", and training then finished on all rows."
    medians = ", ".join(f"{steps:.0f}" for steps in rows.groupby("n")["steps"].median())
    return (
        f"Each fit of {name} was {what}, with every weight trained for {range_of(rows['steps'])} "
        f"minibatch steps of {optimiser}; the median steps at the successive sizes were {medians}. "
        f"{stopping}"
    )


def _groups(name: str, rows: pd.DataFrame) -> list[str]:
    grouped = rows[rows["group_size"] > 1] if "group_size" in rows else rows[:0]
    if not len(grouped):
        return [f"The rows of {name} were the raw samples."]
    return [
        f"In {len(grouped)} of its {len(rows)} fits, from n = {grouped['n'].min()} on, those rows were "
        f"not the samples but the means of x and y over groups of {range_of(grouped['group_size'], 3)} "
        "neighbouring samples."
    ]
