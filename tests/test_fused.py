"""The fused kernel, with no GPU: in Pallas' interpreter, and compiled for an H100."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dare
from dare.core.data import Data, Keys
from dare.core.hints import Hints
from dare.core.trees import stack
from dare.fitting.batches import Job, Outcome, call_each, run_batch
from dare.networks import Layer, fused, output
from dare.networks.fused import Adam, Moments, batching, selftest
from dare.networks.fused.layout import BATCH, Layout
from dare.networks.fused.rounding import rounded_gradients
from dare.networks.fused.selftest import by_kernel, by_optax, mismatch, trials
from dare.networks.steps import Batches
from dare.training.steppers import select
from dare.training.steppers.xla import XlaStepper

CPU = jax.devices("cpu")[0]
ADAM = Adam(b1=0.8, b2=0.95, weight_decay=0.5)
"""The decays are far from their defaults, so that a kernel that ignores one fails."""
NARROW = Layout(1, (24, 24))


@functools.cache
def batched(function, adam, **options):
    return jax.jit(jax.vmap(functools.partial(function, adam, **options)))


def interpret(trial, adam=ADAM):
    return batched(by_kernel, adam, interpret=True)(trial)


def pick(tree, index):
    return jax.tree.map(lambda array: np.asarray(array)[index], tree)


def assert_identical(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def zero_moments(network):
    return Moments(*[jax.tree.map(jnp.zeros_like, network)] * 2)


def by_emulation(adam, trial):
    optimizer = optax.adamw(lambda t: trial.rates[t], **adam._asdict())
    x, y, period = trial.batches

    def step(t, carry):
        network, state = carry
        gradient = rounded_gradients(network, x[t % period], y[t % period][None])
        updates, state = optimizer.update(gradient, state, network)
        return optax.apply_updates(network, updates), state

    return lax.fori_loop(0, trial.stop, step, (trial.network, optimizer.init(trial.network)))[0]


# Results.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "adam"),
    [
        (Layout(8, (64, 64, 64)), Adam()),
        (Layout(6, (32, 20, 9, 32)), Adam(b1=0.0, eps=0.1)),
        (Layout(16, (50,) * 4), ADAM),
        (Layout(4, (100, 128, 70)), ADAM),
    ],
    ids=str,
)
def test_kernel_matches_optax_and_rounds_as_emulated(layout, adam, capfd):
    trial = trials(layout, layout.members)
    got = interpret(trial, adam)
    assert mismatch(trial.network, got, batched(by_optax, adam)(trial)) is None
    assert "RACE" not in capfd.readouterr().out
    emulated = batched(by_emulation, adam)(trial)
    for a, b, start in zip(*map(jax.tree.leaves, (got, emulated, trial.network)), strict=True):
        assert abs(a - b).sum() < 0.01 * abs(b - start).sum()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("field", ["pause", "stop", "period", "rates", "x", "weight", "overflow"])
def test_a_narrow_network_cannot_tell_what_its_neighbour_does(field):
    trial = trials(NARROW, 3)._replace(stop=np.full(3, 4, np.int32))
    changed = jax.tree.map(np.copy, trial)
    array, index, value = {
        "pause": (changed.pause, 0, 0),
        "stop": (changed.stop, 0, 3),
        "period": (changed.batches.period, 0, 2),
        "rates": (changed.rates, (0, 3), 0.01),
        "x": (changed.batches.x, (0, 1, 0, 5), np.nan),
        "weight": (changed.network[1].weight, (0, 2, 2), np.inf),
        "overflow": (changed.network[0].weight, 0, 6e4),
    }[field]
    array[index] = value
    got = interpret(changed)
    assert_identical(pick(got, [1, 2]), pick(undisturbed(), [1, 2]))
    if field in ("x", "weight", "overflow"):
        assert not np.isfinite(output(pick(got, 0), trial.batches.x[0, 0])).any()
    else:
        wanted = batched(by_optax, ADAM)(changed)
        for i in range(3):
            assert mismatch(*pick((trial.network, got, wanted), [i])) is None


@functools.cache
def undisturbed():
    return interpret(trials(NARROW, 3)._replace(stop=np.full(3, 4, np.int32)))


@pytest.mark.slow
def test_no_steps_change_nothing_and_impossible_steps_give_nan():
    trial = trials(NARROW, 3)
    trial.pause[:] = 0
    trial.stop[:] = 0, len(trial.rates[0]) + 1, 1
    trial.batches.period[2] = 5
    got = interpret(trial)
    assert_identical(pick(got, 0), pick(trial.network, 0))
    assert all(np.isnan(array[1:]).all() for array in jax.tree.leaves(got))


@pytest.mark.slow
def test_nested_vmap_with_shared_arguments_is_one_launch():
    trial = trials(Layout(2, (40, 40)), 2)
    network, rates = pick(trial.network, 0), trial.rates[0] * np.float32([[1], [2]])

    def kernel(rates, batches):
        arguments = ADAM, rates, network, zero_moments(network), fused.pack(batches), 0, 2
        return fused.advance(*arguments, interpret=True)[0]

    def portable(rates, batches):
        return by_optax(ADAM, selftest.Trial(rates, network, batches, 0, 2))

    def grid(function):
        return jax.jit(jax.vmap(jax.vmap(function, (0, None)), (None, 0)))

    traced = grid(kernel).trace(rates, trial.batches)
    assert re.findall(r"Mesh\(grid=\((\d+),\)", str(traced.jaxpr))[-1:] == ["4"]
    got, wanted = (grid(function)(rates, trial.batches) for function in (kernel, portable))
    before = jax.tree.map(lambda array: array[None], network)
    for index in np.ndindex(2, 2):
        assert mismatch(before, *pick((got, wanted), (*index, None))) is None


@pytest.mark.slow
def test_first_layer_and_targets_keep_more_than_half_precision():
    """Rounding any one of x, w, b and y to fp16 would move the error of 3e-4 by over 1e-4."""
    w, b = np.float32(1.0003), np.float32(-15.503)
    x = np.full(BATCH, 15.52, np.float32)
    y = w * x + b + 2 - np.float32(3e-4)
    one = np.ones((1, 1), np.float32)
    network = Layer(w * one, b[None]), Layer(one, 0 * one[0]), Layer(one, 2 * one[0])
    batches = Batches(x[None, None], y[None], 1)
    _, moments = fused.advance(
        Adam(), np.zeros(1), network, zero_moments(network), batches, 0, 1, interpret=True
    )
    assert moments.mean[-1].bias.item() / BATCH == pytest.approx(3e-4, abs=2e-5)


@pytest.mark.slow
def test_half_precision_barely_moves_the_risk():
    """Training is chaotic, so one network's risk moves by several percent; the mean must not."""
    rng, count, steps = np.random.default_rng(1), 24, 500
    x = rng.uniform(-2, 2, (count, 32, 1, BATCH)).astype(np.float32)
    truth = np.sin(3 * x[:, :, 0])
    y = truth + rng.standard_normal(truth.shape, np.float32)
    trial = trials(Layout(1, (32, 32, 32)), count)._replace(
        rates=np.tile(np.linspace(5e-3, 0, steps, dtype=np.float32), (count, 1)),
        batches=Batches(x, y, np.full(count, 32)),
        stop=np.full(count, steps),
    )
    predict = jax.vmap(jax.vmap(output, (None, 0)))
    rounded, exact = (
        np.square(predict(batched(path, Adam())(trial), x)[:, :, 0] - truth).mean(axis=(1, 2))
        for path in (by_emulation, by_optax)
    )
    assert exact.mean() < 0.2 * truth.var()
    change = np.log(rounded / exact)
    assert abs(change.mean()) < 3.5 * change.std(ddof=1) / count**0.5 < 0.1


# The check before first use.


@pytest.mark.slow
def test_comparison_passes_the_kernel():
    assert selftest.disagreement(CPU, ADAM, NARROW, 3, interpret=True) is None


@pytest.mark.slow
def test_comparison_fails_a_kernel_that_ignores_the_relu(monkeypatch):
    from dare.networks.fused import kernel

    monkeypatch.setattr("dare.networks.fused.tiles.gate", lambda h, delta: delta)
    monkeypatch.setattr(batching, "_trainer", batching._trainer.__wrapped__)
    # `jit` would reuse a sound trace of the kernel, or keep this one for later tests.
    monkeypatch.setattr(kernel, "launch", kernel.launch.__wrapped__)
    assert "differs" in selftest.disagreement(CPU, ADAM, NARROW, 2, interpret=True)


def test_comparison_passes_rounding_but_not_a_frozen_bias_or_one_bad_network():
    trial = trials(Layout(2, (64, 64, 64)), selftest.DISTINCT)
    got, wanted = (jax.device_get(batched(path, ADAM)(trial)) for path in (by_emulation, by_optax))
    assert mismatch(trial.network, got, wanted) is None
    frozen = (*got[:-1], got[-1]._replace(bias=trial.network[-1].bias))
    assert "differs" in mismatch(trial.network, frozen, wanted)
    for value in (0, np.nan):
        spoilt = jax.tree.map(np.copy, got)
        spoilt[1].weight[5, :8] = value
        assert "differs" in mismatch(trial.network, spoilt, wanted)


def test_comparison_fails_a_kernel_that_drifts_in_one_block(monkeypatch):
    @jax.custom_batching.custom_vmap
    def drift(array):
        return array

    drift.def_vmap(lambda size, batched, array: (array.at[-1].multiply(1 + 1e-6), True))
    monkeypatch.setattr(
        selftest, "by_kernel", lambda _, trial, interpret: jax.tree.map(drift, trial.network)
    )
    assert "copies of one network" in selftest.disagreement(CPU, ADAM, NARROW, 40)


# Limits.


@pytest.mark.parametrize(
    ("dim", "widths", "batch", "cause"),
    [
        (0, (64, 64), 128, "inputs"),
        (1, (64,), 128, "hidden layers"),
        (1, (8,) * 5, 128, "hidden layers"),
        (1, (64, 129), 128, "128 units"),
        (1, (65,) * 4, 128, "64 units"),
        (1, (64, 64), 64, "batches"),
    ],
)
def test_unsupported_names_the_cause(dim, widths, batch, cause):
    assert cause in fused.unsupported(dim, widths, batch)


@pytest.mark.parametrize("packed", [False, True])
def test_advance_refuses_batches_with_other_inputs(packed):
    trial, other = (pick(trials(Layout(dim, (8, 8)), 1), 0) for dim in (2, 3))
    batches = fused.pack(other.batches) if packed else other.batches
    with pytest.raises(ValueError, match="2 inputs"):
        fused.advance(ADAM, trial.rates, trial.network, zero_moments(trial.network), batches, 0, 1)


def test_import_leaves_pallas_alone():
    code = "import sys, dare.networks.fused; sys.exit('jax.experimental.pallas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("layout", "adam", "blocks", "spill_limit"),
    [
        (Layout(8, (64,) * 3), Adam(), 2, 128),
        (Layout(8, (32,) * 3), Adam(weight_decay=0.1), 2, 0),
        (Layout(16, (64,) * 4), Adam(eps=1e-3), 1, 1024),
        (Layout(16, (128,) * 3), Adam(), 1, 4096),
    ],
    ids=str,
)
def test_kernel_compiles_for_an_h100(
    compile_for_h100, layout, adam, blocks, spill_limit, monkeypatch, capfd
):
    """`blocks` must fit on a multiprocessor. The spill limits, in bytes, catch a collapse."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    kernel = jax.vmap(functools.partial(by_kernel, adam, interpret=False))
    compile_for_h100(kernel, trials(layout, 5))
    report = "".join(capfd.readouterr())
    [(spilled, registers)] = re.findall(r"(?s)frame, (\d+) bytes spill.*?Used (\d+) reg", report)
    # The barriers are the last thing in shared memory, and CUDA reserves 1 KiB for each block.
    offsets = re.findall(r"(?:__dynamic_shmem__\d*\+|add\.s32\s+%r\d+, %r\d+, )(\d+)", report)
    shared = max(map(int, offsets)) + 8
    print(f"{registers} registers, {spilled} bytes spilled, {shared} bytes of shared memory")
    assert 80_000 < shared <= 233_472 // blocks - 1024 - 128
    assert int(spilled) <= spill_limit


@pytest.fixture
def as_on_hopper(monkeypatch, pretend):
    """Makes `MLP` choose its path as it would on an H100 whose check gives the `verdict`."""

    def choose(verdict=None):
        pretend("H100", memory=30e9)
        monkeypatch.setattr(fused, "unavailable", lambda *_: verdict)

    return choose


@pytest.mark.slow
def test_a_run_says_why_it_did_not_use_the_kernel(as_on_hopper):
    def stepper(**settings):
        return dare.MLP(**settings).program(256, 2, Hints(1, 2)).candidates[0].stepper

    as_on_hopper()
    assert stepper().path == stepper(optimizer=optax.adam(1e-3)).path == "fused"
    sgd = stepper(optimizer=optax.sgd(0.1))
    assert isinstance(sgd, XlaStepper)
    assert sgd.path == "xla, because the kernel runs only Adam and AdamW"
    assert "standardised" in stepper(plain=True).path
    assert "only the squared loss" in stepper(loss="absolute").path
    assert "only dense ReLU" in stepper(activation="tanh").path
    as_on_hopper("it disagreed")
    assert stepper().path == "xla, because it disagreed"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"optimizer": optax.adam(1e-3), "validation": 0}])
def test_a_whole_fit_in_the_kernel_matches_the_portable_one(as_on_hopper, monkeypatch, settings):
    net, hints = dare.MLP(width=32, depth=2, steps=8, **settings), Hints(1, 2)
    datas = [dare.Holder().draw(Keys(0, r), n).samples for r, n in enumerate((200, 300))]
    keys, x = list(jax.random.split(jax.random.key(0))), datas[0].x
    portable = list(net.estimate_each(keys, datas, hints))
    as_on_hopper()
    monkeypatch.setattr(
        select, "KernelStepper", functools.partial(select.KernelStepper, interpret=True)
    )
    # The interpreter has side effects, which a loop of varying length under vmap cannot hold.
    if net.validation:
        fits = net.estimate_each(keys, datas, hints)
        outcomes = [Outcome([fit.model(x)], fit.diagnostics, fit.faults) for fit in fits]
    else:
        outcomes = run_batch(
            net, [Job(*each, hints, [x]) for each in zip(keys, datas, strict=True)]
        )
    for got, want in zip(outcomes, portable, strict=True):
        assert (got.diagnostics["path"], want.diagnostics["path"]) == ("fused", "xla")
        assert np.std(got.predictions[0] - want.model(x)) < 0.03 * np.std(want.model(x))


def test_networks_get_options_on_a_gpu_that_this_jax_knows(pretend):
    pretend("L4")
    options = dare.Composite().compiler_options(256, Hints(1, 2))
    assert options["xla_gpu_deterministic_ops"]
    # XLA refuses an unknown option on every device.
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1


@pytest.mark.parametrize("width", [32, 48])
def test_the_check_runs_the_machine_code_that_trains_on_an_h100(
    compile_for_h100, as_on_hopper, monkeypatch, capfd, width
):
    def machine_code(function, *arguments):
        assert "mosaic_gpu" in compile_for_h100(function, *arguments).as_text()
        return re.search(r"(?s)\.entry.*?\n}\n", "".join(capfd.readouterr()))[0]

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    as_on_hopper()
    net, hints = dare.MLP(width=width), Hints(1, 2)
    program, data = net.program(300, 2, hints), net.pad(Data(np.zeros((300, 2)), np.zeros(300)))
    programs, datas = stack([(program, data)] * 6)
    trains = machine_code(call_each, programs, jax.random.split(jax.random.key(0), 6), datas)
    check = functools.partial(by_kernel, program.candidates[0].stepper.adam, interpret=False)
    trial = trials(Layout(2, (width,) * 3).padded, 528)
    assert machine_code(lambda trial: jax.vmap(check)(trial), trial) == trains
