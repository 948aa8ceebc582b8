"""How a recipe names a function, what its key covers, and how it reaches a worker."""

import pickle
import subprocess
import sys

import pytest
from choice_cases import load, quiz

import tokenloom as tl
from tokenloom.user_code.function import UserFunction

CLEAN = "import word_lists.stop\ndef fix(text, end='.'):\n    return text + end\n"


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a UserFunction in a project where clean.py imports word_lists.stop, which imports word_lists.base."""
    (tmp_path / "clean.py").write_text(CLEAN)
    (tmp_path / "word_lists").mkdir()
    (tmp_path / "word_lists/stop.py").write_text("def words():\n    from . import base\n")
    (tmp_path / "word_lists/base.py").write_text("WORDS = 1\n")
    (tmp_path / "unrelated.py").write_text("")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda spec: UserFunction(spec, "map", tmp_path, tmp_path / "reads")
    for name in ("clean", "word_lists", "word_lists.stop"):
        sys.modules.pop(name, None)


def changed(old, new):
    return {name for name in old | new if old.get(name) != new.get(name)}


def test_a_function_is_named_by_its_file_or_its_module(make):
    assert make("clean.py:fix")("a") == "a."
    assert make({"function": "clean:fix", "args": {"end": "!"}})("a") == "a!"
    assert make("os.path:basename")("a/b") == "b"


@pytest.mark.parametrize(
    ("file", "parts"),
    [("clean.py", {"file clean.py"}), ("word_lists/base.py", {"file base.py"}), ("unrelated.py", set())],
)
def test_the_key_names_the_file_that_was_edited(make, tmp_path, file, parts):
    before = make("clean.py:fix")
    old_parts = before.parts
    (tmp_path / file).write_text("# edited\n" + (tmp_path / file).read_text())
    after = make("clean.py:fix")
    assert changed(old_parts, after.parts) == parts
    assert (before.key != after.key) == bool(parts)
    assert before.behaviour_key == after.behaviour_key


def test_the_key_names_the_argument_or_version_that_changed(make):
    spec = {"function": "clean.py:fix", "args": {"end": "!"}, "version": 1}
    assert changed(make(spec).parts, make(spec | {"args": {"end": "?"}}).parts) == {"argument end"}
    assert changed(make(spec).parts, make(spec | {"version": 2}).parts) == {"version"}


def test_a_version_stands_for_what_cannot_be_hashed(make):
    ones = (1 for _ in range(9))
    with pytest.raises(tl.TokenloomError, match="map: a generator"):
        _ = make(lambda: next(ones)).key
    assert make({"function": lambda: next(ones), "version": 1}).key


def test_the_settings_of_a_librarys_torch_module_count(make):
    torch = pytest.importorskip("torch")
    layers = [torch.nn.TransformerEncoderLayer(4, 2, 4, norm_first=first) for first in (False, True, False)]
    for layer in layers:
        layer.load_state_dict(layers[0].state_dict())
    first, other, same = (make(layer).key for layer in layers)
    assert first == same != other


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("clean.py", "names no function"),
        ("gone.py:fix", "gone.py was not found"),
        ("clean.py:fixx", 'Did you mean "fix"'),
        ("no_such_package:fix", "ModuleNotFoundError"),
        ({"function": "clean.py:fix", "arg": {}}, 'Did you mean "args"'),
        ({"function": "clean.py:fix", "args": [1]}, "keyword arguments"),
        (3, "not a function"),
    ],
)
def test_a_mistake_is_named(make, spec, message):
    with pytest.raises(tl.TokenloomError, match=f"^map: .*{message}"):
        make(spec)


@pytest.mark.slow
def test_a_worker_process_gets_the_same_function_and_key(make):
    end = "."
    functions = [make("clean.py:fix"), make(lambda text: text + end)]
    program = "import pickle, sys\nfor function in pickle.load(sys.stdin.buffer): print(function('a'), function.key)"
    worker = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(functions), capture_output=True)
    assert worker.stdout.decode().splitlines() == [f"a. {function.key}" for function in functions]


@pytest.mark.slow
def test_results_from_a_file_that_was_kept_in_memory_are_not_served_to_a_fresh_process(tmp_path):
    (tmp_path / "train.py").write_text(
        "import functools, pathlib, sys, tokenloom as tl\n"
        "number = functools.cache(lambda: int(open('number.txt').read()))\n"
        f"source = {{'records': {quiz(1)!r}, 'state_encoder': lambda rows: [number()] * len(rows)}}\n"
        "for text in sys.argv[1:]:\n"
        "    pathlib.Path('number.txt').write_text(text)\n"
        "    loader = tl.Loader({'tokenizer': 'bytes', 'batch_size': 1, 'sources': {'a': source}}, tensors='numpy')\n"
        "print(loader[0]['state_values'][0])\n"
    )
    for texts, served in [(["1", "2"], b"1"), (["2"], b"2")]:
        assert subprocess.check_output([sys.executable, "train.py", *texts], cwd=tmp_path).strip() == served


def encoder_in_script(path, source):
    path.write_text(source)
    names = {"__name__": "__main__"}
    exec(compile(source, path, "exec"), names)
    return {"encoder": {"model": names["encode"], "takes": "text"}}


def test_a_state_resumes_after_an_edit_beside_the_encoder_but_not_inside_it(tmp_path):
    script = "def encode(texts): return [[len(text)] for text in texts]\n"
    first = load(quiz(8), encoder_in_script(tmp_path / "train.py", script))
    first.seek(1)
    load(quiz(8), encoder_in_script(tmp_path / "train.py", "rate = 0.1\n" + script)).load_state_dict(first.state_dict())
    other = load(quiz(8), encoder_in_script(tmp_path / "train.py", script.replace("[len", "[-len")))
    with pytest.raises(tl.TokenloomError, match="encoder of source"):
        other.load_state_dict(first.state_dict())


# Saved by commit e48674e, at step 1 of the loader below.
OLD_STATE = {
    "version": 1,
    "order_version": 1,
    "split": "train",
    "step": 1,
    "past": {
        "seq_len": 1,
        "seed": 0,
        "shuffle": False,
        "bucket": None,
        'data of source "quiz"': "6e8f1da29b87a3c1",
        'choice_dropout of source "quiz"': 0,
        'wording of source "quiz"': "e117e69fd250a5de",
        'max_length of source "quiz"': {"state": 512, "question": 512, "choice": 512},
        'encoder of source "quiz"': "cae8f27304e03a01",
        "batch_size": 4,
        "shares": {},
        "rows taken (epochs, steps or drop_last)": 4,
    },
    "checksum": "9b216aa51c9a6095",
}


def test_a_state_with_the_earlier_hash_of_its_encoder_resumes():
    def loader(**top):
        return load(quiz(8), top, state_encoder=lambda rows: [len(row["choices"]) for row in rows])

    resumed = loader(encoder={"model": lambda texts: [[len(text)] for text in texts], "takes": "text"})
    with pytest.warns(tl.TokenloomWarning, match="encoder cannot be compared"):
        resumed.load_state_dict(OLD_STATE)
    assert next(iter(resumed))["state_values"].tolist() == [6, 2, 3, 4]
    with pytest.raises(tl.TokenloomError, match="encoder of source"):
        loader().load_state_dict(OLD_STATE)
