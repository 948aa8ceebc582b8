import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import tokenloom
from tokenloom.encode.chat.choice import choose
from tokenloom.errors import TokenloomError, TokenloomWarning
from tokenloom.tokenizer import define, load

CONTROLS = [{"content": "<s>", "special": True}, {"content": "</s>", "special": True}]


@pytest.fixture
def folder(tmp_path, tiny):
    (tmp_path / "tok").mkdir()
    (tmp_path / "tok/tokenizer.json").write_text(tiny(added=CONTROLS))
    return tmp_path / "tok"


def configured(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return define(folder.name, folder.parent)


def test_the_fingerprint_ignores_names_and_paths(folder, tmp_path):
    first = configured(folder, name_or_path="a", eos_token="</s>")
    shutil.copytree(folder, tmp_path / "moved")
    assert configured(tmp_path / "moved", name_or_path="b", eos_token={"content": "</s>"}) == first
    assert define("moved/tokenizer.json", tmp_path) == first


def test_the_fingerprint_follows_settings_and_templates(folder):
    configs = [{}, {"eos_token": "<s>"}, {"bos_token": None}, {"add_bos_token": True}, {"chat_template": "a"}]
    definitions = [configured(folder, **config) for config in configs]
    assert len({definition.fingerprint for definition in definitions}) == len(configs)
    plain, renamed, without, adding, _ = map(load, definitions)
    assert (plain.adds_bos, adding.adds_bos, without.bos_id, renamed.eos_id) == (False, True, None, plain.bos_id)
    assert plain.lineage() == renamed.lineage()


def test_template_files_win_over_the_settings(folder):
    listed = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert choose(None, configured(folder, chat_template=listed), folder).sources == {"default": "a", "tool_use": "b"}
    (folder / "chat_template.jinja").write_text("c")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("d")
    assert choose(None, configured(folder, chat_template=listed), folder).sources == {"default": "c", "tool_use": "d"}


def test_a_template_of_any_name_is_kept(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rag.jinja").write_text("a")
    settings = json.loads(configured(folder).files["tokenizer_config.json"])
    assert settings["chat_template"] == [{"name": "rag", "template": "a"}]


def test_tokens_listed_only_in_the_settings_are_added(folder):
    plain = load(configured(folder))
    size = plain.vocab_size
    grown = load(configured(folder, added_tokens_decoder={size: {"content": "<new>", "special": True}}))
    assert (grown.vocab_size, grown.encode("<new>", True).tolist()) == (size + 1, [size])
    assert grown.lineage() == (plain.lineage()[0], plain.lineage()[1] | {"<new>": size})


def test_lineage_tells_other_splitting_apart(tiny, from_json):
    assert from_json(tiny()).lineage()[0] != from_json(tiny(r"\S+|\s+")).lineage()[0]


def test_threads_share_one_tokenizer(folder):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(load, [configured(folder)] * 8))) == 1


@pytest.mark.parametrize(
    ("file", "content", "spec", "message"),
    [
        ("x", "", "missing.json", "was not found"),
        ("x", "", "./no/such/folder", "was not found"),
        ("x", "", "", "was not found"),
        ("x", "", 7, "type int is not a tokenizer"),
        ("x", "", ".", "has no tokenizer.json"),
        ("a.txt", "words", "a.txt", "not a tokenizer.json"),
        ("a.json", '{"model": ', "a.json", "not a valid tokenizer.json"),
        ("a.json", '{"words": 1}', "a.json", "not a valid tokenizer.json"),
        ("a.json", '{"model": {"vocab": {"a": 0}, "merges": ["x y"]}}', "a.json", "not a valid tokenizer.json"),
        ("a.model", "words", "a.model", "not a SentencePiece model"),
        ("a.model", "", "a.model", "not a SentencePiece model"),
        ("tok/tokenizer_config.json", "{", "tok", "damaged"),
    ],
)
def test_mistakes_get_a_message(folder, tmp_path, file, content, spec, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(TokenloomError, match=message):
        load(define(spec, tmp_path)).encode("a")


@pytest.fixture
def fake_hub(tmp_path, monkeypatch, tiny):
    """A hub of one model, which fills a cache as the real client does."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.delenv("HUGGINGFACE_HUB_CACHE", raising=False)
    root = tmp_path / "hf/hub/models--me--model"
    files = {
        "tokenizer.json": tiny(added=CONTROLS),
        "tokenizer_config.json": '{"eos_token": "<s>"}',
        "additional_chat_templates/tool_use.jinja": "tools",
    }

    def download(model, file, **_):
        for path, content in ((root / "refs/main", "abc"), (root / "snapshots/abc" / file, files[file])):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        return str(path)

    def info(model, **_):
        if hub.error:
            raise hub.error
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    hub = SimpleNamespace(download=download, files=files, error=None)
    monkeypatch.setattr("huggingface_hub.model_info", info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return hub


def test_a_cached_model_is_defined_without_any_heavy_import(fake_hub, tmp_path):
    definition = define("me/model", tmp_path)
    script = (
        "import pathlib, sys; from tokenloom.tokenizer import define;"
        "print(*(define(name, pathlib.Path()).fingerprint for name in ('me/model', 'me/model@abc')),"
        " *{'huggingface_hub', 'tokenizers', 'fastokens', 'numba', 'tiktoken', 'sentencepiece'} & set(sys.modules))"
    )
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(Path(tokenloom.__file__).parents[1])}
    printed = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, check=True)
    assert printed.stdout.split() == [definition.fingerprint] * 2


def test_a_partly_cached_model_is_completed(fake_hub, tmp_path):
    fake_hub.download("me/model", "tokenizer.json")
    tokenizer = load(define("me/model", tmp_path))
    assert tokenizer.named_tokens["eos_token"] == "<s>"
    settings = json.loads(tokenizer.definition.files["tokenizer_config.json"])
    assert settings["chat_template"] == [{"name": "tool_use", "template": "tools"}]


def test_offline_a_partly_cached_model_is_used_with_a_warning(fake_hub, tmp_path):
    fake_hub.download("me/model", "tokenizer.json")
    fake_hub.error = ConnectionError("no route")
    with pytest.warns(TokenloomWarning, match="guessed"):
        define("me/model", tmp_path)


def test_hub_failures_say_what_to_do(fake_hub, tmp_path):
    del fake_hub.files["tokenizer.json"]
    with pytest.raises(TokenloomError, match=r"has no tokenizer\.json"):
        define("me/model", tmp_path)
    fake_hub.error = ConnectionError("no route")
    with pytest.raises(TokenloomError, match=r"no route.*with a connection"):
        define("me/model", tmp_path)
    fake_hub.error.response = SimpleNamespace(status_code=404)
    with pytest.raises(TokenloomError, match="Check the spelling"):
        define("me/model", tmp_path)
