"""Teaches a base model a chat template, and talks to the saved model with transformers alone.

python examples/base_to_chat.py runs/chat
"""

import sys
from pathlib import Path

from tiny_llama import tiny_llama
from transformers import Trainer, TrainingArguments, pipeline

import tokenloom as tl
from tokenloom.adapters import with_loader

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHATS = [{"instruction": "Who are you?", "output": "A tiny model."}, {"instruction": "Hi", "output": "Hello!"}]


def train(folder: Path, steps: int = 60) -> str:
    recipe = {"tokenizer": "bytes", "add_tokens": ["<|im_start|>", "<|im_end|>"], "cache_dir": folder / "cache"}
    sources = {"chats": {"records": CHATS, "template": CHATML}}
    loader = tl.Loader(recipe, sources=sources, seq_len=64, batch_size=2, steps=steps)
    model = tiny_llama(256)
    model.resize_token_embeddings(loader.vocab_size)
    args = TrainingArguments(str(folder), num_train_epochs=1, learning_rate=2e-2, report_to="none", use_cpu=True)
    trainer = with_loader(Trainer)(model, args, train_dataset=loader)
    trainer.train()
    trainer.save_model(str(folder / "model"))

    chat = pipeline("text-generation", str(folder / "model"), device="cpu")
    return chat([{"role": "user", "content": "Who are you?"}], do_sample=False)[0]["generated_text"][-1]["content"]


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
