import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenloom.errors import TokenloomError
from tokenloom.kinds.chat.template_source import find_template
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
    assert find_template(None, configured(folder, chat_template=listed), folder).sources == {
        "default": "a",
        "tool_use": "b",
    }
    (folder / "chat_template.jinja").write_text("c")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("d")
    assert find_template(None, configured(folder, chat_template=listed), folder).sources == {
        "default": "c",
        "tool_use": "d",
    }


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_where_the_tokenizer_has_none(folder, file):
    (folder / file).write_text('{"chat_template": "processor"}')
    assert find_template(None, configured(folder), folder).sources == {"default": "processor"}
    assert find_template(None, configured(folder, chat_template="own"), folder).sources == {"default": "own"}


def test_a_transformers_object_gets_the_processors_template_from_its_folder(folder):
    transformers = pytest.importorskip("transformers")
    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert find_template(None, define(tokenizer, folder), folder).sources == {"default": "processor"}


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_broken_link_is_not_taken_for_a_missing_file(folder, file):
    (folder / file).symlink_to("../blobs/gone")
    with pytest.raises(TokenloomError, match=f"cannot be read.*{file}"):
        define(folder.name, folder.parent)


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
        ("tok/chat_template.json", "{}", "tok", "damaged"),
    ],
)
def test_mistakes_get_a_message(folder, tmp_path, file, content, spec, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(TokenloomError, match=message):
        load(define(spec, tmp_path)).encode("a")
