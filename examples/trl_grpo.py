"""TRL's GRPOTrainer on a loader of prompts: python examples/trl_grpo.py runs/grpo"""

import sys
from pathlib import Path

from byte_tokenizer import byte_tokenizer
from tiny_llama import tiny_llama
from trl import GRPOConfig, GRPOTrainer

import tokenloom as tl
from tokenloom.adapters import with_loader


def reward(completions: list[list[dict[str, str]]], answer: list[str], **others: object) -> list[float]:
    """`answer` is the column in `keep`. A model this small gets something for any digit."""
    texts = [completion[0]["content"] for completion in completions]
    return [(right in text) + sum(map(str.isdigit, text)) / 4 for text, right in zip(texts, answer, strict=True)]


def train(folder: Path, steps: int = 60) -> dict[str, float]:
    records = [{"question": f"{a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]
    sums = {"records": records, "kind": "prompts", "keep": ["answer"], "holdout": 0.1}
    recipe = {"tokenizer": "bytes", "batch_size": 8, "steps": steps, "cache_dir": folder / "cache"}
    recipe["sources"] = {"sums": sums}
    sizes = {"num_generations": 4, "per_device_train_batch_size": 32, "max_completion_length": 4}  # 8 prompts x 4
    local = {"report_to": "none", "use_cpu": True, "bf16": False}
    args = GRPOConfig(str(folder), num_train_epochs=1, learning_rate=1e-2, save_steps=20, **sizes, **local)
    data = {"train_dataset": tl.Loader(recipe), "eval_dataset": tl.Loader(recipe, split="validation")}
    trainer = with_loader(GRPOTrainer)(tiny_llama(257), reward, args, processing_class=byte_tokenizer(), **data)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    trainer.evaluate()
    return trainer.state.log_history[-1]


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
