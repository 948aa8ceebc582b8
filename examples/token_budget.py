"""Trains in micro-batches of at most MAX_TOKENS positions, so that memory is bounded and little of it is padding.

python examples/token_budget.py runs/budget
"""

import sys
from pathlib import Path

import torch
from offline_recipe import recipe
from tiny_llama import tiny_llama

import tokenloom as tl

MAX_TOKENS = 256


def train(folder: Path, steps: int = 30) -> list[float]:
    """Returns the loss of each step."""
    model = tiny_llama(vocab_size=256)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = []
    for batch in tl.Loader(recipe(folder, steps), format="padded"):
        losses.append(0.0)
        for micro in batch.split(max_tokens=MAX_TOKENS):
            loss = model(**micro).loss  # already divided by the targets of the whole step
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    first, *_, last = train(Path(sys.argv[1]))
    print(f"loss {first:.3f} to {last:.3f}")
