"""Tokenizers named by a Hugging Face model, with the real client and a Hub on loopback."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import web_server
from huggingface_hub import constants, errors, file_download, hf_api
from web_server import MODEL

import tokenloom as tl
from tokenloom.kinds.chat.template_source import builtin, find_template
from tokenloom.tokenizer import define, load

pytestmark = pytest.mark.slow

CONTROLS = [{"content": "<s>", "special": True}, {"content": "</s>", "special": True}]
SETTINGS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


@pytest.fixture
def server(tmp_path, monkeypatch, tiny):
    with web_server.running() as server:
        server.files = {
            "tokenizer.json": tiny(added=CONTROLS).encode(),
            "tokenizer_config.json": b'{"eos_token": "<s>"}',
            "chat_template.jinja": b"own",
        }
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Older clients copy this constant when they are imported.
        url_template = "HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(file_download, url_template, settings[url_template], raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        for name in ["HF_HUB_CACHE", "HF_ASSETS_CACHE"]:
            monkeypatch.setenv(name, settings[name])
        variables = {"HF_ENDPOINT": server.url, "HF_TOKEN": "test-token", "no_proxy": "127.0.0.1"}
        for name, value in (variables | {"TOKENLOOM_PATIENCE": "0.1"}).items():
            monkeypatch.setenv(name, value)
        yield server


def cache_files(files):
    """As transformers does: the client also records which of them the model lacks."""
    for file in files:
        with contextlib.suppress(errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(MODEL, file)


def template(name=MODEL, key=None):
    return find_template(key, define(name, Path()), Path()).sources


def test_a_cached_model_is_defined_without_a_request_or_a_heavy_import(server):
    definition = define(MODEL, Path())
    assert define(f"{MODEL}@{server.commit()}", Path()) == definition
    server.requests.clear()
    script = (
        "import pathlib, sys; from tokenloom.tokenizer import define;"
        "print(*(define(name, pathlib.Path()).fingerprint for name in sys.argv[1:]),"
        " *{'huggingface_hub.file_download', 'tenacity', 'tokenizers', 'fastokens', 'numba'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, MODEL, f"{MODEL}@{server.commit()}"]
    env = os.environ | {"PYTHONPATH": str(Path(tl.__file__).parents[1])}
    printed = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert (printed.stdout.split(), server.requests) == ([definition.fingerprint] * 2, [])


@pytest.mark.parametrize("filled_by", ["tokenloom", "transformers", "a whole download"])
def test_a_copy_of_the_hubs_cache_needs_no_request(server, filled_by, tmp_path):
    if filled_by == "tokenloom":
        define(MODEL, Path())
        shutil.rmtree(tmp_path / "assets", ignore_errors=True)
    elif filled_by == "transformers":
        cache_files([*SETTINGS, "chat_template.jinja"])
    elif hasattr(huggingface_hub, "get_cached_repo_tree"):
        huggingface_hub.snapshot_download(MODEL)
    else:
        pytest.skip("this huggingface_hub keeps no list of a model's files")
    server.requests.clear()
    assert (template(), server.requests) == ({"default": "own"}, [])


def test_a_partial_copy_is_completed_at_its_own_commit(server):
    server.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    cache_files(["tokenizer.json"])
    server.files["chat_template.jinja"] = b"later"
    assert template() == {"default": "own", "tool_use": "tools"}
    assert load(define(MODEL, Path())).named_tokens["eos_token"] == "<s>"


def test_the_cache_is_followed_when_it_is_updated_or_loses_a_file(server):
    assert template() == {"default": "own"}
    server.files["chat_template.jinja"] = b"later"
    assert template() == {"default": "own"}
    cache_files(["tokenizer.json"])
    assert template() == {"default": "later"}
    os.unlink(huggingface_hub.try_to_load_from_cache(MODEL, "chat_template.jinja"))
    assert template() == {"default": "later"}


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_downloaded(server, file):
    del server.files["chat_template.jinja"]
    server.files[file] = b'{"chat_template": "processor"}'
    cache_files([*SETTINGS, "chat_template.jinja"])
    assert template() == {"default": "processor"}


def test_a_model_without_a_template_gets_the_built_in_one_and_offline_too(server, tmp_path, monkeypatch):
    del server.files["chat_template.jinja"]
    server.before = lambda handler: 404 if "chat_template" in handler.path else None  # as a mirror, with no commit
    assert template() == builtin().sources
    shutil.rmtree(tmp_path / "assets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert template() == builtin().sources


@pytest.mark.parametrize("failure", [429, 503, 401, "offline"])
@pytest.mark.parametrize("config", [b"{}", b'{"chat_template": "superseded"}'])
def test_a_template_that_cannot_be_fetched_is_never_replaced(server, failure, config, monkeypatch):
    server.files["tokenizer_config.json"] = config
    cache_files(SETTINGS)
    server.before = lambda handler: failure
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    chat = {"records": [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]}
    for tokenizer, keys in [(MODEL, {}), ("bytes", {"template": MODEL})]:
        with pytest.raises(tl.TokenloomError, match=rf"{MODEL}.*chat_template\.jinja.*template"):
            tl.prepare({"tokenizer": tokenizer, "sources": {"a": chat | keys}})
    assert template(key="builtin") == builtin().sources
    assert len(tl.prepare({"tokenizer": MODEL, "sources": {"a": {"records": ["a text"]}}})["a"]["train"]) == 1


def test_a_template_is_found_once_the_hub_is_back(server):
    cache_files(SETTINGS)
    server.before = lambda handler: 503
    definition = define(MODEL, Path())
    server.before = lambda handler: None
    assert find_template(None, definition, Path()).sources == {"default": "own"}


@pytest.mark.parametrize("cached", [1, 2])
def test_special_tokens_are_never_guessed_for_want_of_a_file(server, cached):
    cache_files(SETTINGS[:cached])
    server.before = lambda handler: 503
    with pytest.raises(tl.TokenloomError, match=rf"{SETTINGS[cached]}.*503.*snapshots"):
        define(MODEL, Path())


@pytest.mark.parametrize("where", ["/api/", "/resolve/"])
def test_a_rate_limit_is_waited_out(server, where, monkeypatch):
    cache_files(SETTINGS)
    monkeypatch.delenv("TOKENLOOM_PATIENCE")
    sleeps = server.limit_rate(monkeypatch, {"RateLimit": '"api";r=0;t=290'}, 290, where)
    assert (template(), len(sleeps)) == ({"default": "own"}, 1)


def test_a_push_during_the_download_mixes_no_commits(server):
    pushed = {"chat_template.jinja": b"later", "additional_chat_templates/tool_use.jinja": b"tools"}
    server.before = lambda handler: server.files.update(pushed) if "/resolve/" in handler.path else None
    assert template() == {"default": "later", "tool_use": "tools"}


def test_failures_say_what_to_do(server):
    with pytest.raises(tl.TokenloomError, match="Check the spelling"):
        define(f"{MODEL}@v9", Path())
    del server.files["tokenizer.json"]
    with pytest.raises(tl.TokenloomError, match=r"has no tokenizer\.json"):
        define(MODEL, Path())
    server.before = lambda handler: 503
    with pytest.raises(tl.TokenloomError, match=r"503.*with a connection"):
        define(MODEL, Path())
