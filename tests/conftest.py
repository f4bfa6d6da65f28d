import importlib.util
import os
import subprocess
import sys

import equinox as eqx
import jax
import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"
settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 cuda_compute_capability { major: 9 }
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def command(tmp_path):
    """Runs `dare` as a user would, in a process of its own and an empty folder."""

    def run(*arguments, wait=True):
        line = [sys.executable, "-m", "dare", *map(str, arguments)]
        options = {
            "cwd": tmp_path,
            "text": True,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        return subprocess.run(line, **options) if wait else subprocess.Popen(line, **options)

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs `dare` in this process, which is quicker. Returns the exit status and both streams."""
    from dare.cli import main, simulate

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(simulate, "keep_compiled_code", lambda: None)
    monkeypatch.setattr(simulate.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dare", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return (1, out, err + code) if isinstance(code, str) else (code or 0, out, err)

    return run


@pytest.fixture
def pretend(monkeypatch):
    """`pretend("H100")` makes all of dare take its branches for that device, on the CPU."""
    from dare.runtime import devices

    kinds = {
        "H100": ("gpu", "9.0"),
        "A100": ("gpu", "8.0"),
        "L4": ("gpu", "8.9"),
        "T4": ("gpu", "7.5"),
        "TPU": ("tpu", None),
    }

    def choose(kind="T4", memory=2**32):
        platform, capability = kinds[kind]
        hardware = devices.Hardware(platform, kind, capability, 1, memory)
        monkeypatch.setattr(
            devices, "_examined", lambda _, number: hardware._replace(number=number)
        )
        # JAX would otherwise reuse what it traced for another kind of device.
        jax.clear_caches()
        chosen.append(kind)

    chosen = []
    yield choose
    if chosen:
        jax.clear_caches()


@pytest.fixture
def compile_for_h100():
    """Compiles `function(*arguments)` with JAX's CUDA plugin, which needs no GPU for that."""
    from jax.experimental import topologies

    from dare.runtime.workarounds import ON_A_GPU

    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        stop = pytest.fail if os.environ.get("DARE_REQUIRE_KERNEL") else pytest.skip
        stop("compiling for an H100 needs JAX's CUDA plugin")
    gpu = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(gpu.devices, "gpu"), jax.P())

    def compile_it(function, *arguments):
        arrays, others = eqx.partition(arguments, eqx.is_array)
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arrays
        )
        program = jax.jit(lambda a: eqx.filter(function(*eqx.combine(a, others)), eqx.is_array))
        return program.lower(shapes).compile(ON_A_GPU)

    return compile_it


@pytest.fixture
def compilations():
    """A list that grows by one for each compilation."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
