"""A plain loop in which each conversation counts the same, however long, and each sum three times as much.

python examples/weighted_loop.py runs/weighted
"""

import sys
from pathlib import Path

import torch
from offline_recipe import SEQ_LEN
from tiny_gpt import TinyGPT, summed_loss

import tokenloom as tl


def train(folder: Path, steps: int = 50) -> list[float]:
    records = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(1, n + 1)))} for n in range(1, 12)]
    records += [{"prompt": f"{n} + {n}?", "completion": str(2 * n), "weight": 3} for n in range(12)]
    recipe = {"tokenizer": "bytes", "seq_len": SEQ_LEN, "batch_size": 4, "steps": steps, "cache_dir": folder / "cache"}
    loader = tl.Loader(recipe | {"sources": {"sums": {"records": records, "weigh": "documents"}}})
    torch.manual_seed(0)
    model = TinyGPT(loader.vocab_size, SEQ_LEN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for batch in loader:
        losses.append(0.0)
        for micro in batch.split(2):
            summed = summed_loss(model(**micro.inputs), micro["targets"], micro["loss_weights"])
            loss = summed / micro["num_items_in_batch"]
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    print(f"last loss {train(Path(sys.argv[1]))[-1]:.4f}")
