"""The cores and memory that this process may use, within the limits of a container or a batch job."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import joblib

MEMBERSHIP = Path("/proc/self/cgroup")
"""Linux lists here the control groups of this process, by which containers and Slurm limit it."""
GROUPS = Path("/sys/fs/cgroup")
GUESSED_MEMORY = 2**33
"""For a system that does not say how much it has."""


@functools.cache
def cores() -> int:
    """The cores. Slurm may grant some of a node's without binding the job to them."""
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE")
    return min(joblib.cpu_count(), int(granted)) if granted else joblib.cpu_count()


@functools.cache
def memory() -> int:
    """The bytes of main memory."""
    if os.name != "posix":
        return GUESSED_MEMORY
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *_limits_of_control_groups(), *_limits_of_slurm()])


def _limits_of_control_groups() -> Iterator[int]:
    """A group's limit binds all below it, so every group up to the root counts."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, file = GROUPS, "memory.max"  # Version 2 has one tree for all controllers.
        elif "memory" in controllers.split(","):
            root, file = GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for path in (root / each / file for each in (group, *group.parents)):
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def _limits_of_slurm() -> Iterator[int]:
    """Slurm states megabytes, and zero for all of the node."""
    for name, shares in ("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", cores()):
        if megabytes := int(os.environ.get(name) or 0):
            yield megabytes * shares * 2**20
