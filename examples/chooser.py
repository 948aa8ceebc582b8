"""Trains a small chooser on banking77, on the CPU, over a frozen encoder that runs once.

    python examples/chooser.py FOLDER [--test]

FOLDER has train.csv and test.csv, with or without the prefix banking77_. The data is by Casanueva et al. at PolyAI
(https://github.com/PolyAI-LDN/task-specific-datasets, CC BY 4.0). Needs torch and transformers.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import tokenloom as tl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def make_recipe(folder: Path, model: str, epochs: int) -> dict[str, Any]:
    prefix = "banking77_" if (folder / "banking77_train.csv").exists() else ""
    source = {
        "files": {split: folder / f"{prefix}{split}.csv" for split in ("train", "test")},
        "kind": "choices",  # "text" is the question, and the distinct values of "category" are the choices
        "labels": lambda label: label.replace("_", " "),
        "holdout": 0.1,
    }
    return {
        "tokenizer": model,
        "encoder": {"model": model, "pooled_only": True},
        "batch_size": 64,
        "epochs": epochs,
        "sources": {"banking77": source},
    }


class Chooser(nn.Module):
    """Moves each question towards its choice, and scores by cosine. It has no weights for particular choices."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shift = nn.Sequential(nn.Linear(width, 1024), nn.GELU(), nn.Dropout(0.2), nn.Linear(1024, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, question_pooled: Tensor, choice_pooled: Tensor, choice_present: Tensor) -> Tensor:
        question = self.norm(question_pooled)
        question = nn.functional.normalize(question + self.shift(question), dim=-1)
        cosines = torch.einsum("rw,rcw->rc", question, choice_pooled) / choice_pooled.norm(dim=-1).clamp(min=1e-6)
        return (30 * cosines).masked_fill(~choice_present, -1e4)


@torch.no_grad()
def accuracy(chooser: Chooser, loader: tl.Loader) -> float:
    chooser.eval()
    right = total = 0
    for batch in loader:
        right += int((chooser(**batch.inputs).argmax(dim=1) == batch["target"]).sum())
        total += int((batch["target"] >= 0).sum())
    return right / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--test", action="store_true", help="also score the test file, once tuning is done")
    arguments = parser.parse_args()
    recipe = make_recipe(arguments.folder, arguments.model, arguments.epochs)

    began = time.perf_counter()
    train, holdout = tl.Loader(recipe), tl.Loader(recipe, split="validation")
    _, choices, width = train[0]["choice_pooled"].shape
    print(f"{choices} choices, ready in {time.perf_counter() - began:.1f} s")

    torch.manual_seed(0)
    chooser = Chooser(width)
    optimizer = torch.optim.AdamW(chooser.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=len(train))
    for epoch in range(arguments.epochs):
        chooser.train()
        for batch in train.epoch(epoch):
            nn.functional.cross_entropy(chooser(**batch.inputs), batch["target"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        print(f"epoch {epoch + 1}: holdout accuracy {accuracy(chooser, holdout):.2%}", flush=True)
    if arguments.test:
        print(f"test accuracy {accuracy(chooser, tl.Loader(recipe, split='test')):.2%}")


if __name__ == "__main__":
    try:
        main()
    except tl.TokenloomError as error:
        raise SystemExit(str(error)) from None
