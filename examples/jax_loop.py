"""JAX on numpy batches. Every batch has the same shape, so the step is compiled once.

python examples/jax_loop.py runs/jax
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from offline_recipe import SEQ_LEN, recipe

import tokenloom as tl

Arrays = dict[str, jax.Array]


def initial(vocab_size: int, width: int = 32) -> Arrays:
    shapes = {"tokens": (vocab_size, width), "positions": (SEQ_LEN, width), "attention": (3, width, width)}
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {name: 0.1 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=True)}


def logits(weights: Arrays, input_ids: jax.Array, position_ids: jax.Array, segment_ids: jax.Array) -> jax.Array:
    states = weights["tokens"][input_ids] + weights["positions"][position_ids]
    queries, keys, values = jnp.einsum("rpi,kio->krpo", states, weights["attention"])[:, :, :, None]
    together = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    attended = jax.nn.dot_product_attention(queries, keys, values, mask=together, is_causal=True)
    return (states + attended[:, :, 0]) @ weights["tokens"].T


def loss(weights: Arrays, batch: Arrays) -> jax.Array:
    scores = jax.nn.log_softmax(logits(weights, batch["input_ids"], batch["position_ids"], batch["segment_ids"]))
    trained = batch["targets"] != -100  # JAX would take -100 as an index from the end
    picked = jnp.take_along_axis(scores, jnp.where(trained, batch["targets"], 0)[..., None], axis=-1)[..., 0]
    counts = batch.get("loss_weights", trained)
    return -(picked * counts).sum() / jnp.where(trained.any(), counts.sum(), 1)


@jax.jit
def update(weights: Arrays, batch: Arrays) -> tuple[Arrays, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), value


def train(folder: Path, steps: int = 100) -> list[float]:
    loader = tl.Loader(recipe(folder, steps), tensors="numpy")
    weights, losses = initial(loader.vocab_size), []
    for batch in loader:
        weights, value = update(weights, dict(batch))  # JAX takes only a plain dict as a tree
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    losses = train(Path(sys.argv[1]))
    print(f"loss {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
