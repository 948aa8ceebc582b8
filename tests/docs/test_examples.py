"""Every block of Python, YAML or shell in the README and docs/ runs, or is listed here with the reason."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from corpora import jsonl
from docs.pages import PAGES, ROOT, blocks

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# (page, some text of the block): why it does not run here. A test that is named covers it.
NOT_RUN = {
    ("README.md", "pip install ."): "installs the project and runs these tests",
    ("development.md", "make test"): "runs these tests",
    ("performance.md", "make bench"): "installs the peers and takes minutes",
    ("compatibility.md", "pytest"): "runs these tests",
    ("choices.md", "examples/chooser.py"): "needs banking77: test_the_example_learns_a_tiny_file",
    ("cluster.md", "sbatch"): "needs Slurm: test_the_parts_leave_the_last_prepare_nothing_to_tokenize",
    ("order.md", "divmod(i, W)"): "is a fragment: test_batches_equal_the_reference_across_blocks_and_laps",
    ("remote.md", "--out s3://"): "names a bucket: test_commands_take_the_url_of_a_store_or_of_a_folder_of_them",
    ("torchtitan-megatron.md", "llama3_8b"): "needs GPUs: test_an_optimizer_step_is_a_step_of_the_recipe",
    ("torchtitan-megatron.md", "torchrun"): "needs GPUs: test_an_optimizer_step_is_a_step_of_the_recipe",
    ("torchtitan-megatron.md", "pretrain_gpt"): "needs GPUs: test_the_bounds_of_packed_documents_are_the_loaders",
    ("trainers.md", "init_process_group"): "needs ranks: test_gradients_on_two_ranks_equal_those_on_one",
    ("trainers.md", "torchrun --nproc"): "needs ranks: test_a_killed_loop_resumes_to_identical_weights",
    ("trainers.md", "init_device_mesh"): "needs GPUs: test_ranks_of_one_tensor_parallel_group_get_the_same_rows",
    ("trainers.md", "LightningModule"): "has only part of a module: test_the_example_goes_on_from_its_checkpoint",
}
# The other transcripts show real corpora, so their commands run but print other figures.
SAME_OUTPUT = {"commands.md"}
BLOCKS = [block for page in PAGES for block in blocks(page)]


def is_listed(block, entries=NOT_RUN):
    return any(block.page == page and text in block.text for page, text in entries)


def examples(*languages):
    chosen = [block for block in BLOCKS if block.language in languages and not is_listed(block)]
    return pytest.mark.parametrize("block", chosen, ids=str)


def enter(block):
    """Makes recipe.yaml the first whole recipe of the block's page, if it has one."""
    assert "://" not in block.text, "A block that names a URL is never run. List it in NOT_RUN."
    for other in BLOCKS:
        whole = all(re.search(rf"(?m)^{key}:", other.text) for key in ("tokenizer", "seq_len", "sources"))
        if (other.page, other.language) == (block.page, "yaml") and whole and "://" not in other.text:
            Path("recipe.yaml").write_text(other.text, encoding="utf-8")
            break
    if block.page == "inspecting.md":
        jsonl(Path("web/a.jsonl"), [b'"A page."'] * 141_349 + ["0x00 0x00 !"])
        keys = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 8, "steps": 125_000}
        sources = {"web": {"files": "web/a.jsonl", "layout": "windows"}}
        Path("recipe.yaml").write_text(yaml.safe_dump(keys | {"sources": sources}))


def language_model(loader):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=loader.vocab_size, **sizes))


def stand_ins(block):
    """The names that an example takes for granted."""
    names = {"tl": tl, "np": np, "checkpoint": {}, "games": [], "weights": 0, "update": lambda weights, _: (weights, 0)}
    if block.page not in ("README.md", "choices.md", "api.md", "trainers.md", "weights.md"):
        return names
    import torch
    import transformers

    if block.page == "choices.md":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        encoder = transformers.BertModel(transformers.BertConfig(vocab_size=257, **sizes))
        encoder.save_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        scale = torch.ones(1, requires_grad=True)
        return names | {
            "model": lambda question_pooled, choice_pooled, **_: (
                scale * (choice_pooled * question_pooled[:, None]).sum(2)
            ),
            "cross_entropy": torch.nn.functional.cross_entropy,
        }

    if "DPOTrainer" in block.text or "load_classifier" in block.text:
        return names | task_stand_ins()

    import accelerate

    loader = tl.Loader("recipe.yaml", format="hf")
    model = language_model(loader)
    if block.page == "README.md":
        # The logits of a batch of this size would take gigabytes.
        model.lm_head = torch.nn.Linear(16, 1)
        model.loss_function = lambda logits, **_: logits.sum()
    return names | {
        "loader": loader,
        "batch": loader[0],
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "your_work": as_it_is,
        "Accelerator": lambda: accelerate.Accelerator(cpu=True),
        "Trainer": transformers.Trainer,
        "TrainingArguments": lambda *given, **keys: transformers.TrainingArguments(*given, use_cpu=True, **keys),
        "DataLoader": torch.utils.data.DataLoader,
        "DistributedSampler": torch.utils.data.DistributedSampler,
    }


def task_stand_ins():
    """The names of the examples for DPO and classifiers."""
    import tokenizers
    import transformers
    import trl

    pairs = [{"prompt": f"What is {n} + 1?", "chosen": f"{n + 1}", "rejected": f"{n}"} for n in range(30)]
    jsonl(Path("pairs.jsonl"), pairs)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"\0": 0}, "\0"))
    models = [transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)) for _ in range(2)]
    return {
        "model": models[0],
        "reference": models[1],
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="\0"),
        "DPOTrainer": trl.DPOTrainer,
        "DPOConfig": lambda *given, **keys: trl.DPOConfig(*given, use_cpu=True, bf16=False, **keys),
        "load_classifier": lambda **keys: transformers.BertForSequenceClassification(
            transformers.BertConfig(vocab_size=256, **sizes, **keys)
        ),
        "Trainer": transformers.Trainer,
        "TrainingArguments": lambda *given, **keys: transformers.TrainingArguments(*given, use_cpu=True, **keys),
    }


def as_it_is(batch):
    return batch


@examples("python")
@pytest.mark.slow
def test_python_runs(block, folder):
    enter(block)
    names = stand_ins(block)
    exec(compile("\n" * block.line + block.text, block.page, "exec"), names)
    if isinstance(names.get("loader"), tl.Loader):
        names["loader"].close()


@examples("yaml")
@pytest.mark.slow
def test_yaml_is_a_recipe_that_serves_a_batch(block, folder):
    keys = yaml.safe_load(block.text)
    web = {"files": "web/b.jsonl.zst"}
    if not keys.keys() <= tl.Recipe.all_fields().keys():
        keys = {"sources": {"web": web | keys}}
    keys = {"seq_len": 64, "batch_size": 8, "sources": {"web": web}} | keys
    if not any("store" in source for source in keys["sources"].values()):
        keys.setdefault("tokenizer", "bytes")
    Path("example.yaml").write_text(yaml.safe_dump(keys))
    recipe = load_recipe("example.yaml")
    if "://" not in block.text:  # a recipe with a URL is checked, and never opened
        with tl.Loader(recipe, tensors="numpy") as loader:
            assert loader[0].num_targets


@examples("sh", "bash", "shell", "console")
@pytest.mark.slow
def test_commands_succeed(block, folder, capsys):
    enter(block)
    text = block.text.replace("\\\n", " ")
    steps = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text) or [(line, None) for line in text.splitlines()]
    for line, printed in steps:
        if words := shlex.split(line, comments=True):
            assert words[0] == "tokenloom", "Only tokenloom's commands run here. List the block in NOT_RUN."
            capsys.readouterr()
            status, (out, err) = main(words[1:]), capsys.readouterr()
            assert status == 0, err
            if printed and block.page in SAME_OUTPUT:
                assert out.strip() == printed.strip()


def test_no_example_hides_behind_another_language_or_none():
    assert {block.language for block in BLOCKS} <= {"python", "yaml", "sh", "bash", "shell", "console", "text", ""}
    command = re.compile(r"(?m)^(\$ |(tokenloom|python|torchrun|make|pip|pytest|import) )")
    assert not [str(block) for block in BLOCKS if block.language in ("", "text") and command.search(block.text)]


def test_each_block_that_is_listed_and_each_test_that_covers_it_exists():
    assert not [entry for entry in NOT_RUN if sum(is_listed(block, [entry]) for block in BLOCKS) != 1]
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    assert not [name for name in re.findall(r"test_\w+", str(NOT_RUN)) if f"def {name}(" not in tests]
