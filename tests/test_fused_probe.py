"""Which optimisers the fused kernel takes over. A false match would be a silently wrong result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from dare.networks import Layer
from dare.networks.fused import Adam, recognise

STEPS = 3000
NETWORK = tuple(
    Layer(np.zeros((outputs, inputs)), np.zeros(outputs))
    for inputs, outputs in itertools.pairwise((2, 8, 1))
)
COSINE = optax.warmup_cosine_decay_schedule(0.0, 2e-3, 100, STEPS)
CONSTANT = optax.constant_schedule(1e-3)
ADAM = optax.adam(1e-3)


def late(before, after):
    return lambda t: jnp.where(t < STEPS - 5, before, after)


def by_rank(network):
    return jax.tree.map(lambda leaf: leaf.ndim, network)


def adam_then(transform):
    return optax.chain(optax.scale_by_adam(), transform, optax.scale(-1e-3))


@pytest.mark.parametrize(
    ("optimizer", "adam", "schedule"),
    [
        (ADAM, Adam(), CONSTANT),
        (optax.adamw(COSINE), Adam(weight_decay=1e-4), COSINE),
        (optax.adamw(1e-3, 0.0, 0.9999, 1e-3, weight_decay=2), Adam(0, 0.9999, 1e-3, 2), CONSTANT),
        (optax.inject_hyperparams(optax.adam)(COSINE, b2=0.95), Adam(b2=0.95), COSINE),
    ],
)
def test_adamw_gives_its_settings_and_rates(optimizer, adam, schedule):
    found, rates = recognise(optimizer, NETWORK, STEPS)
    assert found == adam
    assert (rates.shape, rates.dtype) == ((STEPS,), np.float32)
    np.testing.assert_allclose(rates, schedule(jnp.arange(STEPS)), rtol=1e-6, atol=1e-9)


OTHERS = {
    "sgd": optax.sgd(1e-3, momentum=0.9),
    "nesterov": optax.nadam(1e-3),
    "amsgrad": optax.amsgrad(1e-3),
    "radam": optax.radam(1e-3),
    "lion": optax.lion(1e-3),
    "lamb": optax.lamb(1e-3),
    "muon": optax.contrib.muon(1e-3),
    "needs the loss": optax.lbfgs(),
    "never moves": optax.adam(0.0),
    "eps under the root": optax.adam(1e-3, eps_root=1e-16),
    "rounded momentum": optax.adam(1e-3, mu_dtype=jnp.bfloat16),
    "loose clipping": optax.chain(optax.clip_by_global_norm(1e6), ADAM),
    "clipped updates": adam_then(optax.clip(4.0)),
    "coupled decay": optax.chain(optax.add_decayed_weights(1e-6), ADAM),
    "unscheduled decay": optax.chain(optax.adam(COSINE), optax.add_decayed_weights(-1e-7)),
    "mask by rank": optax.adamw(1e-3, mask=lambda p: jax.tree.map(lambda a: a.ndim > 1, p)),
    "mask by size": optax.adamw(1e-3, mask=lambda p: jax.tree.map(lambda a: a.size < 9, p)),
    "scale by size": adam_then(optax.stateless_with_tree_map(lambda u, _: u / u.shape[-1])),
    "late change of b1": optax.inject_hyperparams(optax.adam)(1e-3, b1=late(0.9, 0.89)),
    "late change for biases": optax.partition({1: optax.adam(late(1e-3, 0)), 2: ADAM}, by_rank),
    "skips NaN": optax.chain(optax.zero_nans(), ADAM),
    "projection": optax.chain(ADAM, optax.keep_params_nonnegative()),
    "accumulation": optax.MultiSteps(ADAM, 2).gradient_transformation(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_optimisers_are_refused(name):
    assert recognise(OTHERS[name], NETWORK, STEPS) is None


def test_probing_leaves_jax_in_single_precision():
    assert recognise(ADAM, jax.eval_shape(lambda: NETWORK), 1)[1].tolist() == [np.float32(1e-3)]
    assert jnp.zeros(1).dtype == jnp.float32
