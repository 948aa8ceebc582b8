"""A folder of small made-up files, tokenizers and models, with the names that the manual uses."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zstandard
from corpora import jsonl, sentences
from scored_pages import write_pages

from tokenloom.cli import main

RECIPE = """
tokenizer: bytes
seq_len: 64
batch_size: 8
epochs: 3
sources:
  web: {files: web/a.jsonl, layout: pack, holdout: 0.2}
"""
GPT2_EOS = 50256
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(folder, size=257, added=()):
    """A path wins over a model's name, so this folder stands in for the model. EOS is id `size - 1`."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"unused{number}" for number in range(len(pieces), size - 1)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *added])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))


def save_models(root):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=257, **sizes))
    encoder.save_pretrained(root / "sentence-transformers/all-MiniLM-L6-v2")
    config = transformers.LlamaConfig(vocab_size=259, bos_token_id=257, eos_token_id=258, pad_token_id=258, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(root / CHAT_MODEL)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    config |= {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    (root / CHAT_MODEL / "tokenizer_config.json").write_text(json.dumps(config))


def save_texts(root):
    names = ["web/a.jsonl", "prose.jsonl", "maths.jsonl", "stories.jsonl"]
    for seed, name in enumerate(names):
        jsonl(root / name, sentences(40 if seed == 0 else 600, seed))
    crawl = [{"text": text, "language": "en", "licence": "mit", "meta": {"score": 4}} for text in sentences(2000, 9)]
    (root / "web/b.jsonl.zst").write_bytes(zstandard.compress("\n".join(map(json.dumps, crawl)).encode()))
    jsonl(root / "notes.jsonl", ["Hello, world.", "Second\nnote."])
    for folder in ("books", "code"):
        (root / folder).mkdir()
    (root / "books/one.txt").write_text("\n".join(sentences(200)), encoding="utf-8")
    pq.write_table(pa.table({"content": sentences(200)}), root / "code/a.parquet")


def save_questions(root):
    sums = [{"question": f"What is {n} + 1?", "answer": f"It is {n + 1}."} for n in range(50)]
    chats = [
        {"messages": [{"role": "user", "content": s["question"]}, {"role": "assistant", "content": s["answer"]}]}
        for s in sums
    ]
    jsonl(root / "gsm8k_test.jsonl", sums)
    jsonl(root / "chat.jsonl", chats)
    asked = ["A baker sells 24 rolls a day. How many rolls does she sell in one week?", "Why do owls hunt at night?"]
    jsonl(root / "benchmark.jsonl", [{"question": one, "answer": "That takes some thought."} for one in asked])
    jsonl(root / "forum.jsonl", ["Hello!", asked[1].lower(), "Help: " + asked[0].replace("one week", "a month")])
    pairs = [{"prompt": f"What is {n} + 1?", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(30)]
    jsonl(root / "pairs.jsonl", pairs)
    (root / "chat.json").write_text(json.dumps(chats))
    (root / "train.csv").write_text("text,label\n" + "".join(f"Card {n} is lost,kind {n % 3}\n" for n in range(70)))


def save_token_files(root):
    export = ["export", str(root / "web/b.jsonl.zst"), "--tokenizer", str(root / "openai-community/gpt2")]
    for to, folder in (("megatron", "data"), ("llmc", "fineweb10B")):
        assert main([*export, "--to", to, "-o", str(root / folder), "--cache-dir", str(root.parent / "cache")]) == 0
    for file in list((root / "data").iterdir()):
        file.rename(file.with_stem("pile_text_document"))
    (root / "openwebtext").mkdir()
    np.arange(3000, dtype="<u2").tofile(root / "openwebtext/train.bin")


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples") / "files"
    save_tokenizer(root / "openai-community/gpt2", GPT2_EOS + 1)
    save_tokenizer(root / CHAT_MODEL, added=["<|im_start|>", "<|im_end|>"])
    save_tokenizer(root / "sentence-transformers/all-MiniLM-L6-v2")
    save_models(root)
    save_texts(root)
    write_pages(root)
    save_questions(root)
    save_token_files(root)
    (root / "recipe.yaml").write_text(RECIPE)
    places = ["--out", str(root / "stores/web"), "--cache-dir", str(root.parent / "cache")]
    assert main(["prepare", str(root / "recipe.yaml"), *places]) == 0
    return root


@pytest.fixture
def folder(page, originals, tmp_path, monkeypatch):
    """The working folder of one page. A name that it lacks is not looked up on the hub."""
    from huggingface_hub import constants

    root = tmp_path / "files"
    if page.parent.name == "start" or page.name == "README.md":
        # These pages begin with nothing. GPT-2's 50,257 logits would be most of the time that they take.
        shutil.copytree(originals / CHAT_MODEL, root / CHAT_MODEL)
        save_tokenizer(root / "openai-community/gpt2")
    else:
        shutil.copytree(originals, root)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("TOKENLOOM_WORKERS", "1")
    monkeypatch.chdir(root)
    return root
