"""`map`: a user's function between the files and the tokenizer."""

import copy
import importlib
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from choice_cases import quiz
from corpora import jsonl, origins, recipe, sentences, shards, splits, texts, train
from training import trained

import tokenloom as tl
from tokenloom.preparing import record_map, workers
from tokenloom.read import text as text_files

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
CLEAN = (
    "import helpers\ndef fix(record, end=''):\n    return record | {'text': helpers.tidy(record['text']) + end}\n"
    "def late(record):\n    from helpers import tidy\n    return tidy(record['text'])\n"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TOKENLOOM_WORKERS", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "clean.py").write_text(CLEAN)
    (tmp_path / "helpers.py").write_text("def tidy(text):\n    return text.upper()\n")
    jsonl(tmp_path / "a.jsonl", ["one", "two", "three"])


@pytest.fixture
def processes(monkeypatch):
    """Any map is slow enough for worker processes."""
    monkeypatch.setenv("TOKENLOOM_WORKERS", "2")
    monkeypatch.setattr(workers, "_SLOW_MAP_SECONDS", 0)
    monkeypatch.setattr(workers, "_WORTH_PROCESSES", 1)


def words(record):
    return [{"text": word, "size": len(word)} for word in record["body"].split()] or None


def in_place(record):
    record.pop("split")
    return record


@pytest.mark.parametrize("function", [lambda record: record["text"], lambda record: [record["text"]] * 2, in_place])
def test_a_result_that_names_no_split_stays_in_that_of_its_record(function):
    records = [{"text": "a", "split": "train"}, {"text": "b", "split": "test"}, {"text": "c", "split": "train"}]
    found = splits(records=records, map=function)
    assert {name: set(texts(store)) for name, store in found.items()} == {"train": {"a", "c"}, "test": {"b"}}
    assert set(tl.texts(recipe(records=records, map=function))) == {"a", "c"}


def test_a_map_may_move_a_record_to_another_split():
    records = [{"text": "a"}, {"text": "b", "split": "test"}]
    assert texts(train(records=records, map=lambda record: record | {"split": "train"})) == ["a", "b"]


def test_it_runs_after_where_and_limit_and_before_keep_the_split_field_and_detection(tmp_path):
    def reshape(record):
        assert record["ok"]
        assert record["body"] != "beyond"
        return [word | {"split": "test" if word["text"] == "d" else "train"} for word in words(record) or ()]

    bodies = ["a bb", "filtered", "", "ccc d", "beyond"]
    pq.write_table(pa.table({"body": bodies, "ok": [body != "filtered" for body in bodies]}), tmp_path / "a.parquet")
    found = splits(files="a.parquet", where={"ok": True}, limit=3, map=reshape, keep=["size"])
    assert (texts(found["train"]), texts(found["test"])) == (["a", "bb", "ccc"], ["d"])
    assert [line for _, line in origins(found["train"])] == [1, 1, 4]
    assert found["train"].column("size").tolist() == [1, 2, 3]
    expected = {"records": 4, "filtered": 1, "dropped": 1, "records_added_by_map": 2}
    assert found["train"].counts.items() >= expected.items()


def test_commands_tell_what_became_of_each_record(run, tmp_path):
    (tmp_path / "split.py").write_text("def words(record):\n    return record['text'].split() or None\n")
    jsonl(tmp_path / "a.jsonl", ["aa bb", " "])
    keys = recipe(files="a.jsonl", map="split.py:words", seq_len=8, batch_size=1)
    assert run("prepare", keys, "--out", "out").status == 0
    for one in (keys, keys | {"sources": {"s": {"store": "out"}}}):
        assert len(run("find", one, "--record", "a.jsonl:1", "--json").json["matches"]) == 2
        assert "the map words returned None" in run("find", one, "--record", "a.jsonl:2").out
        assert "1 dropped" in run("plan", one).out
    assert run("report", keys, "-o", "report.html").status == 0


def test_the_forms_of_a_function_and_a_chain():
    with_args = {"function": "clean.py:fix", "args": {"end": "!"}, "version": 2}
    assert texts(train(files="a.jsonl", map="clean:fix")) == ["ONE", "TWO", "THREE"]
    chain = [lambda record: None if record["text"] == "two" else [record, record], with_args]
    assert texts(train(files="a.jsonl", map=chain)) == ["ONE!", "ONE!", "THREE!", "THREE!"]


def test_a_function_may_change_its_argument_and_yield_it_again():
    def twice(record):
        for _ in range(2):
            record["meta"]["marks"].append("!")
            record["text"] += record["meta"]["marks"][-1] * len(record["meta"]["marks"])
            yield record

    records = [{"text": "a", "meta": {"marks": []}}] * 2
    before = copy.deepcopy(records)
    assert texts(train(records=records, map=twice)) == ["a!", "a!!!"] * 2
    assert records == before


def test_the_kind_is_detected_however_many_records_are_dropped_first(tmp_path):
    jsonl(tmp_path / "a.jsonl", sentences(3000))
    last = sentences(3000)[-1]
    chat = {"prompt": "Hi", "completion": "Yo"}
    assert trained(files="a.jsonl", map=lambda record: chat if record["text"] == last else None) == ["U:Hi<e>A:⟦Yo<e>⟧"]
    with pytest.raises(
        tl.TokenloomError, match=r"every record was left out.*a\.jsonl:1: the map <lambda> returned None"
    ):
        train(files="a.jsonl", limit=5, map=lambda record: None)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No"},
        {"question": "Hi", "choices": ["Yo", "No"], "answer": 1},
        {"input_ids": np.arange(5), "loss_mask": [0, 0, 1, 1, 1]},
    ],
)
def test_every_kind_gets_the_store_of_the_results(record):
    assert train(records=["x"], map=lambda _: record).fingerprint == train(records=[record]).fingerprint


@pytest.mark.parametrize("function", ["fix", "late"])
def test_an_edited_helper_is_a_miss_that_names_it_and_is_imported_again(run, tmp_path, function):
    keys = recipe(files="a.jsonl", map=f"clean.py:{function}")
    assert texts(tl.prepare(keys)["s"]["train"])[0] == "ONE"
    assert "s: hit" in run("prepare", keys).out
    (tmp_path / "helpers.py").write_text("def tidy(text):\n    return text.title()\n")
    assert run("prepare", keys, "--check").out == "s: miss\n  map's file helpers.py was edited\n"
    assert texts(tl.prepare(keys)["s"]["train"])[0] == "One"
    assert run("prepare", recipe(files="a.jsonl"), "--check").out == "s: miss\n  map was removed\n"


def test_each_project_gets_its_own_helper(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/clean.py").write_text(CLEAN)
    (tmp_path / "other/helpers.py").write_text("def tidy(text):\n    return text[::-1]\n")
    found = [texts(train(files="a.jsonl", map=f"{folder}/clean.py:fix"))[0] for folder in (".", "other", ".")]
    assert found == ["ONE", "eno", "ONE"]


def test_an_exception_is_a_bad_record_with_the_functions_own_traceback(tmp_path):
    (tmp_path / "helpers.py").write_text("def tidy(text):\n    return {'one': 'a', 'three': 'c'}[text]\n")
    with pytest.raises(tl.TokenloomError) as refusal:
        train(files="a.jsonl", map="clean.py:fix")
    lines = str(refusal.value).splitlines()
    assert lines[:2] == ["a.jsonl:2: the map fix raised KeyError:", '  File "clean.py", line 3, in fix']
    assert (lines[3], lines[5]) == ('  File "helpers.py", line 2, in tidy', "  KeyError: 'two'")
    assert lines[6].endswith("set on_error: skip.")
    store = train(files="a.jsonl", map="clean.py:fix", on_error="skip")
    assert (texts(store), store.counts["skipped"]) == (["a", "c"], 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"map": lambda record: True}, r"a\.jsonl:1: .*returned a value of type bool"),
        ({"map": lambda record: [1]}, "a list with an item of type int"),
        ({"map": lambda record: sys.exit(0), "on_error": "skip"}, r"a\.jsonl:1: .*raised SystemExit"),
        ({"map": "https://example.org/clean.py:fix"}, "is a URL"),
        ({"map": 3}, "is not a function"),
        ({"map": "clean.py:fix", "files": None, "store": "out"}, "was settled when the store was made"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        train(**{"files": "a.jsonl"} | keys)


def test_a_file_that_could_pass_for_data_runs_no_code(run, tmp_path):
    (tmp_path / "clean.py").write_text("open('ran', 'w').close()\nfix = dict\n")
    (tmp_path / "data.json").write_text(
        '{"tokenizer": "bytes", "sources": {"s": {"files": "a.jsonl", "map": "clean.py:fix"}}}'
    )
    assert "rename it to end in .yaml" in run("prepare", "data.json").err
    assert not (tmp_path / "ran").exists()
    assert run("prepare", (tmp_path / "data.json").rename("data.yaml")).status == 0


def remembering():
    seen = set()
    return lambda record: None if record["text"] in seen else seen.add(record["text"]) or record


def refilling():
    result = {}
    return lambda record: result.update(record) or result


@pytest.mark.parametrize(
    ("function", "how"),
    [
        (lambda record: str(random.SystemRandom().random()), 'called again, the "text" differs'),
        (remembering(), "called again, only one run dropped it"),
        (refilling(), "called again"),
        (lambda record: str(hash(record["text"])), "in a fresh process"),
        (lambda record: "".join(set(record["text"] + "abcdefghijklm")), "in a fresh process"),
        (lambda record: str(os.getpid()) if record["text"].startswith("1.") else record, "in a fresh process"),
    ],
)
def test_two_results_for_one_record_are_refused(function, how, cache, tmp_path):
    jsonl(tmp_path / "a.jsonl", sentences(200) + sentences(400, 1))
    with pytest.raises(tl.TokenloomError, match=rf"a\.jsonl:\d+: map gives two results.*{how}"):
        train(files="a.jsonl", map={"function": function, "version": 1}, on_error="skip")
    assert not shards(cache)


def test_a_long_text_file_is_one_str_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "LONG_TEXT_BYTES", 100)
    (tmp_path / "a.txt").write_text("é line\n" * 50, encoding="utf-8")
    assert texts(train(files="a.txt", map="clean.py:fix")) == ["É LINE\n" * 50]
    monkeypatch.setattr(record_map, "MOST_CHARACTERS", 300)
    with pytest.raises(tl.TokenloomError, match=r"a\.txt:1: .*at most 300 characters.*document to paragraph or line"):
        train(files="a.txt", map="clean.py:late")
    assert len(train(files="a.txt", map="clean.py:late", document="line")) == 50


@pytest.mark.slow
def test_processes_give_the_store_of_threads(tmp_path, request):
    (tmp_path / "noted.py").write_text(
        "import os\ndef note(record):\n    open(f'pid-{os.getpid()}', 'w').close()\n    return record\n"
    )
    jsonl(tmp_path / "a.jsonl", [{"body": text} for text in sentences(300)])
    keys = {"files": "a.jsonl", "map": [words, "clean.py:fix", "noted.py:note"], "shard_bytes": 4000}
    on_threads = train(**keys)
    request.getfixturevalue("processes")
    in_processes = train(**keys, cache_dir="other")
    assert (in_processes.fingerprint, origins(in_processes)) == (on_threads.fingerprint, origins(on_threads))
    assert len(list(tmp_path.glob("pid-*"))) > 4  # two runs with a check each, and a worker's


@pytest.mark.slow
@pytest.mark.parametrize("in_workers", [False, True])
def test_a_function_that_ends_its_process_leaves_the_finished_shards(tmp_path, cache, monkeypatch, request, in_workers):
    if in_workers:
        request.getfixturevalue("processes")

    def fragile(record):
        if record["text"] == "last" and os.environ.get("FRAGILE"):
            os._exit(1)
        return record

    jsonl(tmp_path / "a.jsonl", [*sentences(2000), "last"])
    keys = {"files": "a.jsonl", "map": fragile, "shard_bytes": 4000}
    monkeypatch.setenv("FRAGILE", "1")
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl:2001: map ended its process.*Finished shards are kept"):
        train(**keys)
    finished = shards(cache)
    monkeypatch.delenv("FRAGILE")
    assert len(train(**keys)) == 2001
    assert finished
    assert finished.items() <= shards(cache).items()


@pytest.mark.parametrize(
    ("use", "crash", "how"),
    [
        (tl.prepare, "os._exit(0)", "it exited with status 0"),
        (tl.Loader, "os.kill(os.getpid(), 9)", "it was killed, perhaps for lack of memory"),
        (lambda keys: list(tl.texts(keys)), "os.kill(os.getpid(), 15)", "it got signal 15, Terminated"),
    ],
)
def test_a_function_that_ends_its_process_on_a_first_record_is_an_error_with_the_line(tmp_path, use, crash, how):
    (tmp_path / "helpers.py").write_text(f"import os\ndef tidy(text):\n    return {crash} if text == 'two' else text\n")
    with pytest.raises(tl.TokenloomError, match=rf"a\.jsonl:2: map ended its process on this record: {how}"):
        use(recipe(files="a.jsonl", map="clean.py:fix", on_error="skip", seq_len=4, batch_size=1))


def test_the_command_shows_where_a_function_crashed_and_what_it_printed(tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import ctypes, resource\nprint('loaded')\n"
        "def tidy(text):\n    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "    print('at', text)\n    return ctypes.string_at(0)\n"
    )
    (tmp_path / "recipe.yaml").write_text("tokenizer: bytes\nsources: {s: {files: a.jsonl, map: 'clean.py:fix'}}")
    command = [sys.executable, "-m", "tokenloom", "prepare", "recipe.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "loaded\nat one\n")
    assert 'helpers.py", line 6 in tidy' in done.stderr
    assert "a.jsonl:1: map ended its process on this record: it got signal 11" in done.stderr


def test_what_a_function_prints_and_writes_arrives(capsys, tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import functools, os, sys\nlog = functools.cache(lambda: open(f'log-{os.getpid()}', 'w'))\n"
        "def tidy(text):\n    print('é', text)\n    print(text, end='!', file=sys.stderr)\n"
        "    log().write(text)\n    return text\n"
    )
    train(files="a.jsonl", map="clean.py:fix")
    out, err = capsys.readouterr()
    assert out.startswith("é one\né two\né three\n")
    assert err.startswith("one!two!three!")
    assert any(path.read_text() == err.replace("!", "") for path in tmp_path.glob("log-*"))


@pytest.mark.parametrize("count", ["1", "2"])
def test_only_one_worker_keeps_a_scripts_function_in_its_process(tmp_path, count):
    (tmp_path / "script.py").write_text("""
import dataclasses, enum, os, pathlib, re
import tokenloom as tl
class Case(enum.Enum):
    UPPER = 1
    LOWER = 2
@dataclasses.dataclass
class Fix:
    pattern: re.Pattern
    def tidy(self, text):
        return self.pattern.sub("0", text)
    def __call__(self, record):
        pathlib.Path(f"pid-{os.getpid()}").touch()
        return record | {"text": self.tidy(record["text"]) if record["case"] is Case.UPPER else "lower"}
source = {"records": [{"text": "one", "case": Case.UPPER}], "map": Fix(re.compile("o"))}
print(*tl.texts({"sources": {"s": source}}), os.path.exists(f"pid-{os.getpid()}"))
""")
    out = subprocess.check_output([sys.executable, "script.py"], env=os.environ | {"TOKENLOOM_WORKERS": count})
    assert out.decode() == f"0ne {count == '1'}\n"


def test_a_global_that_the_program_has_set_is_not_lost_on_the_way(tmp_path, monkeypatch):
    (tmp_path / "settable.py").write_text("END = ''\ndef add(record):\n    return record['text'] + END\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("settable")
    module.END = "!"
    with pytest.raises(tl.TokenloomError, match=r"in a fresh process.*pass values as args"):
        train(files="a.jsonl", map=module.add)
    del sys.modules["settable"]


def test_a_value_that_cannot_travel_is_a_bad_record(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl:2: map returned a value that cannot leave its process"):
        train(files="a.jsonl", map=lambda record: record | {"x": record["text"] == "two" and threading.Lock()})


def test_a_worker_gets_objects_of_the_functions_own_classes(tmp_path, processes):
    (tmp_path / "own.py").write_text("class Tag: ...\ndef tag(record):\n    return record | {'tag': Tag()}\n")
    assert texts(train(files="a.jsonl", map="own.py:tag")) == ["one", "two", "three"]


@pytest.mark.parametrize("before", [0, 300])
def test_ctrl_c_ends_a_function_that_hangs(tmp_path, before):
    jsonl(tmp_path / "a.jsonl", [*sentences(before), "last"])
    tester = os.getpid()

    def hang(record):
        if record["text"] != "last":
            return record
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(tester, signal.SIGINT)
        return time.sleep(600)

    with pytest.raises(KeyboardInterrupt):
        train(files="a.jsonl", map=hang)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.slow
def test_a_slow_function_gets_processes_for_a_small_file(tmp_path, monkeypatch):
    def slow(record):
        time.sleep(0.01)
        (tmp_path / f"pid-{os.getpid()}").touch()
        return record

    monkeypatch.setenv("TOKENLOOM_WORKERS", "2")
    assert len(train(files=str(jsonl(tmp_path / "a.jsonl", sentences(300))), map=slow, shard_bytes=4000)) == 300
    assert len(list(tmp_path.glob("pid-*"))) > 2  # the first records, the check, and a worker's


def test_an_edited_data_file_is_a_miss(run, tmp_path):
    (tmp_path / "ends.py").write_text(
        "import pathlib\nadd = lambda r: r['text'] + pathlib.Path('end.txt').read_text()\n"
    )
    keys = recipe(files="a.jsonl", map=["clean.py:fix", "ends.py:add"])
    (tmp_path / "end.txt").write_text("!")
    assert run("prepare", keys).status == 0
    (tmp_path / "end.txt").write_text("??")
    assert "data file end.txt (function 2) changed" in run("prepare", keys, "--check").out
    assert texts(tl.prepare(keys)["s"]["train"])[0] == "ONE??"


def locked():
    lock = threading.Lock()
    return lambda record: lock and record["text"] * 2


def test_a_function_that_cannot_be_pickled_runs_in_this_process(processes):
    assert texts(train(files="a.jsonl", map=locked()))[0] == "oneone"


@pytest.mark.parametrize("function", [locked(), "clean.py:fix"])
def test_a_pickled_loader_needs_no_function(tmp_path, function):
    loader = tl.Loader(recipe(files="a.jsonl", map=function, seq_len=4, batch_size=1), tensors="numpy")
    pickled = pickle.dumps(loader)
    (tmp_path / "clean.py").rename("away.py")
    np.testing.assert_array_equal(pickle.loads(pickled)[0]["targets"], loader[0]["targets"])
    (tmp_path / "away.py").rename("clean.py")
    shutil.rmtree(tmp_path / "cache/stores")
    if isinstance(function, str):
        assert pickle.loads(pickled).fingerprint == loader.fingerprint
    else:
        with pytest.raises(tl.TokenloomError, match="does not carry its map"):
            pickle.loads(pickled)


def test_a_state_encoder_takes_the_same_forms(tmp_path):
    (tmp_path / "board.py").write_text("def planes(rows, value=1):\n    return [value] * len(rows)\n")
    for spec, value in (("board.py:planes", 1), ({"function": "board.py:planes", "args": {"value": 7}}, 7)):
        loader = tl.Loader(recipe(records=quiz(2), state_encoder=spec, batch_size=1), tensors="numpy")
        assert loader[0]["state_values"].tolist() == [value]


def test_mapped_ids_work_on_object_storage_and_on_any_number_of_ranks(s3, run, tmp_path):
    (tmp_path / "as_ids.py").write_text(
        "def as_ids(record):\n"
        "    ids = list(record['text'].encode())\n"
        "    return {'input_ids': ids, 'loss_mask': [at > 1 for at in range(len(ids))]}\n"
    )
    jsonl(tmp_path / "a.jsonl", sentences(100))
    keys = recipe(files="a.jsonl", map="as_ids.py:as_ids", seq_len=64, batch_size=4, cache_dir=f"{s3}/cache")
    assert run("prepare", keys, "--out", f"{s3}/out").status == 0
    whole = tl.Loader(keys, tensors="numpy")[2]["targets"]
    stored = keys | {"sources": {"s": {"store": f"{s3}/out"}}}
    for rank in range(2):
        part = tl.Loader(stored, rank=rank, world_size=2, tensors="numpy")[2]["targets"]
        np.testing.assert_array_equal(part, whole[rank::2])
    plain = recipe(None, files="a.jsonl", holdout=0.2, cache_dir=f"{s3}/cache")
    assert list(tl.texts(plain)) == texts(train(files="a.jsonl", holdout=0.2))
