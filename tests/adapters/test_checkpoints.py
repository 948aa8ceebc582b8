"""Checkpoints are loaded by transformers alone, and have the tokenizer, the template and the stop that were trained."""

import json

import base_to_chat
import lightning
import pytest
import torch
from chat_reference import CHATML, chat, tokenizer_for
from lightning_runs import SETTINGS
from tiny_llama import tiny_llama
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import tokenloom as tl
from tokenloom.adapters import DataModule, with_loader
from tokenloom.adapters.stops import trained_tokenizer

NEW = ["<|im_start|>", "<|im_end|>"]
MESSAGES = chat("u:Hi", "a:Hello")
QUIET = {"num_train_epochs": 1, "report_to": "none", "use_cpu": True, "disable_tqdm": True, "bf16": False}


def recipe(tokenizer, add_tokens=NEW, **source):
    source = {"records": [{"messages": MESSAGES}], "template": CHATML} | source
    keys = {"tokenizer": tokenizer, "add_tokens": add_tokens, "seq_len": 64, "batch_size": 2, "steps": 1}
    return keys | {"sources": {"one": source}}


def trained_ids(keys):
    return tl.prepare(keys)["one"]["train"][0].tolist()


def trainer_for(keys, folder, vocab_size=None, **named):
    loader = tl.Loader(keys)
    model = tiny_llama(vocab_size or loader.vocab_size)
    return with_loader(Trainer)(model, TrainingArguments(str(folder), **QUIET), train_dataset=loader, **named)


@pytest.mark.filterwarnings("error::tokenloom.TokenloomWarning")
def test_a_base_model_learns_who_it_is_and_stops(samples, tmp_path):
    records = json.loads((samples / "identity.json").read_text("utf-8"))
    texts = [text for record in records for text in record.values()]
    base = tokenizer_for(None).train_new_from_iterator(texts, 1000, show_progress=False)
    source = {"files": samples / "identity.json", "template": CHATML}
    keys = recipe(base) | {"sources": {"one": source}}
    loader = tl.Loader(keys, seq_len=192, batch_size=2, steps=200)
    model = tiny_llama(loader.vocab_size - 2)
    model.resize_token_embeddings(loader.vocab_size)
    args = TrainingArguments(str(tmp_path), learning_rate=1e-2, **QUIET)
    with_loader(Trainer)(model, args, train_dataset=loader).train()

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "checkpoint-200")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-200")
    chats = [chat(f"u:{record['instruction']}", f"a:{record['output']}") for record in records]
    store = tl.prepare(keys)["one"]["train"]
    assert tokenizer.apply_chat_template(chats)["input_ids"] == [store[n].tolist() for n in range(len(store))]
    for messages in chats[:3]:
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**prompt, max_new_tokens=100)[0, prompt["input_ids"].shape[1] :]
        assert 5 < len(answer) < 100
        assert tokenizer.decode(answer[-1:]) == "<|im_end|>"


def test_the_example_answers_and_stops(tmp_path):
    assert base_to_chat.train(tmp_path) == "A tiny model."


def test_sft_saves_the_trained_template_over_that_of_its_processing_class(tmp_path):
    keys = recipe(tokenizer_for(), [], template="builtin")
    theirs = tokenizer_for(model_max_length=77, padding_side="left")
    theirs.add_special_tokens({"pad_token": "<pad>"})
    model = tiny_llama(len(theirs))
    args = SFTConfig(str(tmp_path), **QUIET)
    trainer = with_loader(SFTTrainer)(model, args, train_dataset=tl.Loader(keys), processing_class=theirs)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for folder in ("checkpoint-1", "final"):
        saved = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert saved.apply_chat_template(MESSAGES)["input_ids"] == trained_ids(keys)
        assert (saved.pad_token_id, saved.model_max_length, saved.padding_side) == (theirs.pad_token_id, 77, "left")
        assert GenerationConfig.from_pretrained(tmp_path / folder).eos_token_id == theirs.eos_token_id


def test_a_run_on_text_keeps_the_template_of_its_processing_class(tmp_path):
    keys = recipe(tokenizer_for(tags=False), [], records=[{"text": "abc"}], template=None)
    trainer_for(keys, tmp_path, processing_class=tokenizer_for("mine")).save_model()
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine"


def test_prompts_leave_the_checkpoint_to_the_trainers_tokenizer():
    source = {"kind": "prompts", "records": [{"prompt": "Hi"}]}
    assert trained_tokenizer(tl.Loader({"tokenizer": "bytes", "batch_size": 1, "sources": {"one": source}})) is None


def test_too_few_embeddings_are_refused(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"resize_token_embeddings\(258\)"):
        tl.Loader(recipe("bytes"), model=tiny_llama(257))
    with pytest.raises(tl.TokenloomError, match=r"resize_token_embeddings\(258\)"):
        trainer_for(recipe("bytes"), tmp_path, 256).train()


def test_one_id_for_two_new_tokens_is_refused(tmp_path):
    theirs = tokenizer_for(None)
    theirs.add_special_tokens({"pad_token": "<pad>"})
    with pytest.raises(tl.TokenloomError, match="by add_tokens, and '<pad>'"):
        trainer_for(recipe(tokenizer_for(None)), tmp_path, processing_class=theirs).train()


def test_a_run_with_two_templates_is_told_that_none_is_saved(tmp_path):
    keys = recipe("bytes")
    keys["sources"]["two"] = keys["sources"]["one"] | {"template": "builtin"}
    with pytest.warns(tl.TokenloomWarning, match="Checkpoints will lack .* different chat templates"):
        trainer_for(keys, tmp_path).train()
    assert (tmp_path / "checkpoint-1" / "model.safetensors").exists()


class Module(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.model = tiny_llama(vocab_size)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_lightning_checkpoint_holds_the_tokenizers_files(tmp_path):
    keys = recipe("bytes")
    module = Module(258)
    lightning.Trainer(default_root_dir=tmp_path, **SETTINGS).fit(module, datamodule=DataModule(keys, format="hf"))
    assert module.model.generation_config.eos_token_id == 257
    (checkpoint,) = tmp_path.rglob("*.ckpt")
    assert DataModule(keys).save_tokenizer(tmp_path / "out") == [257]
    files = {path.name: path.read_text("utf-8") for path in (tmp_path / "out").iterdir()}
    assert torch.load(checkpoint, weights_only=True)["tokenizer_files"] == files
    assert AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(MESSAGES)["input_ids"] == trained_ids(
        keys
    )
    with pytest.raises(tl.TokenloomError, match="resize_token_embeddings"):
        lightning.Trainer(default_root_dir=tmp_path, **SETTINGS).fit(Module(256), datamodule=DataModule(keys))
