"""In a process of its own: JAX starts threads that make a later fork unsafe."""

SCRIPT = """
import functools, sys
from pathlib import Path
import jax, jax_loop, plain_runs
import tokenloom as tl
from tokenloom.adapters import check_isolation

folder = Path(sys.argv[1])
losses = jax_loop.train(folder, 30)
assert losses[-1] < losses[0] - 0.3, losses

traces = []
count = jax.jit(lambda batch: traces.append(1) or (batch["targets"] != -100).sum())
data = plain_runs.recipe(folder)
for split in ("train", "validation"):
    ranks = [tl.Loader(data, split=split, tensors="numpy", rank=rank, world_size=2) for rank in range(2)]
    for one, other in zip(*ranks):
        assert count(dict(one)) + count(dict(other)) == one.num_targets
assert len(traces) == 1

check_isolation(jax.jit(functools.partial(jax_loop.logits, jax_loop.initial(256))), ranks[0])
"""


def test_jax_learns_from_numpy_batches_and_compiles_once_for_all_steps_splits_and_ranks(launch, tmp_path):
    result = launch("-c", SCRIPT, tmp_path, torchrun=False)
    assert result.returncode == 0, result.stderr
