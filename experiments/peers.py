"""What a competent user would write without dare. Each trainer returns a batched predictor."""

import functools
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from dare.runtime.allowance import cores

BATCH = 128


def he(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        (jax.random.normal(k, (i, o)) * (2 / i) ** 0.5, jnp.zeros(o))
        for k, (i, o) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def apply(params, x, dtype=jnp.float32):
    x = jax.nn.relu(x @ params[0][0] + params[0][1]).astype(dtype)
    for w, b in params[1:-1]:
        x = jax.nn.relu(x @ w.astype(dtype) + b.astype(dtype))
    return (x @ params[-1][0] + params[-1][1])[:, 0]


def _trainer(sizes, steps, dtype=jnp.float32, unroll=1):
    optimizer = optax.adam(1e-3)

    def train(key, x, y):
        x, y = x.reshape(-1, BATCH, x.shape[-1]), y.reshape(-1, BATCH)

        def step(carry, t):
            params, state = carry
            i = t % len(y)
            grads = jax.grad(lambda p: jnp.mean((apply(p, x[i], dtype) - y[i]) ** 2))(params)
            updates, state = optimizer.update(grads, state)
            return (optax.apply_updates(params, updates), state), None

        params = he(key, sizes)
        return lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps), unroll=unroll)[
            0
        ][0]

    return train


def _runner(train_all, key, x, y):
    compiled, keys = jax.jit(train_all), jax.random.split(key, len(x))
    return lambda: functools.partial(jax.vmap(apply), jax.block_until_ready(compiled(keys, x, y)))


def plain_vmap(sizes, steps, key, x, y):
    """jit(vmap(scan)) with optax."""
    return _runner(jax.vmap(_trainer(sizes, steps)), key, x, y)


def best_xla(sizes, steps, key, x, y):
    """Half-precision activations and an unrolled loop on a GPU; a network per core on a CPU."""
    if jax.default_backend() != "cpu":
        return _runner(jax.vmap(_trainer(sizes, steps, jnp.float16, unroll=4)), key, x, y)
    train = jax.jit(_trainer(sizes, steps))
    jobs = list(zip(jax.random.split(key, len(x)), x, y, strict=True))

    def run():
        with ThreadPoolExecutor(cores()) as pool:
            fits = list(pool.map(lambda job: jax.block_until_ready(train(*job)), jobs))
        return lambda new: [apply(params, a) for params, a in zip(fits, new, strict=True)]

    return run


def pytorch(sizes, steps, x, y):
    """Batched matrix products with fused Adam, replayed from a CUDA graph on a GPU."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = (torch.tensor(np.asarray(a), device=device) for a in (x, y))

    def forward(params, z):
        for w, b in params[:-1]:
            z = torch.baddbmm(b, z, w).relu_()
        return torch.baddbmm(params[-1][1], z, params[-1][0])[..., 0]

    def run():
        torch.manual_seed(0)
        params = [
            (
                torch.randn(len(x), i, o, device=device) * (2 / i) ** 0.5,
                torch.zeros(len(x), 1, o, device=device),
            )
            for i, o in itertools.pairwise(sizes)
        ]
        leaves = [leaf.requires_grad_() for layer in params for leaf in layer]
        optimizer = torch.optim.Adam(leaves, 1e-3, fused=True, capturable=device == "cuda")
        rows = torch.arange(BATCH, device=device)

        def step():
            optimizer.zero_grad()
            (forward(params, x[:, rows]) - y[:, rows]).square().mean(1).sum().backward()
            optimizer.step()
            rows.add_(BATCH).remainder_(x.shape[1])

        remaining = steps
        if device == "cuda":
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    step()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step, remaining = graph.replay, steps - 3
        for _ in range(remaining):
            step()
        rows.cpu()  # Waits for the device.
        return lambda new: (
            forward(params, torch.tensor(np.asarray(new), device=device)).detach().cpu()
        )

    return run


def scikit_learn(sizes, steps, x, y):
    """A loop of MLPRegressor, for the nearest whole number of epochs."""
    from sklearn.neural_network import MLPRegressor

    x, y = np.asarray(x), np.asarray(y)
    epochs = round(steps * BATCH / x.shape[1])
    settings = {"alpha": 0, "batch_size": BATCH, "max_iter": epochs, "n_iter_no_change": epochs}

    def run():
        with warnings.catch_warnings(action="ignore"):
            models = [
                MLPRegressor(hidden_layer_sizes=sizes[1:-1], random_state=0, **settings).fit(*a)
                for a in zip(x, y, strict=True)
            ]
        return lambda new: [m.predict(np.asarray(a)) for m, a in zip(models, new, strict=True)]

    return run


@jax.jit
@jax.vmap
def tuned_adam(key, x, y, test_x, steps=8000, batch=256, checkpoints=40):
    """3 × 64 units with spread kinks, Adam at 3e-3 with warm-up and cosine decay, averaged
    weights, and the checkpoint chosen on a fifth of the samples. Returns test predictions."""
    x, test_x, kept = 2 * x - 1, 2 * test_x - 1, len(y) - len(y) // 5
    for_weights, for_batches = jax.random.split(key)
    params, z = [], x[:kept][:512]
    for w, _ in he(for_weights, (x.shape[1], 64, 64, 64)):
        w = w / (z @ w).std(axis=0)
        params.append((w, -jnp.sum(z[:64] * w.T, axis=1)))
        z = jnp.roll(jax.nn.relu(z @ w + params[-1][1]), 64, axis=0)
    params.append((jnp.zeros((64, 1)), jnp.zeros(1)))
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, 200, steps))
    times = (steps * np.linspace(0, 1, checkpoints + 1) ** 2).astype(int)

    def step(t, carry):
        params, state, average = carry
        rows = jax.random.randint(jax.random.fold_in(for_batches, t), (batch,), 0, kept)
        grads = jax.grad(lambda p: jnp.mean((apply(p, x[rows]) - y[rows]) ** 2))(params)
        updates, state = optimizer.update(grads, state)
        params = optax.apply_updates(params, updates)
        return params, state, optax.incremental_update(params, average, 10 / (t + 10))

    def segment(carry, span):
        carry = lax.fori_loop(*span, step, carry)
        return carry, (carry[2], jnp.mean((apply(carry[2], x[kept:]) - y[kept:]) ** 2))

    start = params, optimizer.init(params), params
    averages, losses = lax.scan(segment, start, (times[:-1], times[1:]))[1]
    return apply(jax.tree.map(lambda a: a[losses.argmin()], averages), test_x)
