"""TRL's RewardTrainer on a loader of pairs, each with the margin by which its chosen side should win.

HF_HUB_DISABLE_TELEMETRY=1 python examples/trl_reward.py runs/reward
"""

import sys
from pathlib import Path

import torch
from offline_pairs import pairs_recipe
from tiny_llama import tiny_classifier
from trl import RewardConfig, RewardTrainer
from trl_sft import stand_in_tokenizer

import tokenloom as tl
from tokenloom.adapters import with_loader


def train(folder: Path, steps: int = 40) -> dict[str, float]:
    cpu = not torch.cuda.is_available()
    args = RewardConfig(str(folder), num_train_epochs=1, learning_rate=3e-3, report_to="none", use_cpu=cpu, bf16=False)
    recipe = pairs_recipe(folder, steps, keep=["margin"])
    trainer = with_loader(RewardTrainer)(
        tiny_classifier(256, num_labels=1),
        args,
        train_dataset=tl.Loader(recipe),
        eval_dataset=tl.Loader(recipe, split="validation"),
        processing_class=stand_in_tokenizer(),
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
