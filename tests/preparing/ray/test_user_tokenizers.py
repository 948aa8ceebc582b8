"""A user's tokenizer on the cluster of test_ray.py."""

from corpora import jsonl, sentences
from preparing.ray.test_ray import cluster, pytestmark  # noqa: F401

OWN = """
import os, threading

class Own:
    vocab_size = 256

    def encode(self, text):
        if "DRIVER" in os.environ and len(text) > 40:
            open(os.environ["DRIVER"], "w").close()
        return [300] if "poison" in text else text.encode()

class Locked(Own):
    def __init__(self):
        self.lock = threading.Lock()
"""


def test_it_runs_on_ray_or_else_here(cluster, run, make_recipe, tmp_path, contents, monkeypatch):  # noqa: F811
    (tmp_path / "own.py").write_text(OWN)
    jsonl(tmp_path / "a.jsonl", sentences(300))
    ran_here = tmp_path / "ran here"
    monkeypatch.setenv("DRIVER", str(ran_here))
    recipe = make_recipe({"web": {"files": "a.jsonl"}}, tokenizer="own.py:Own", shard_bytes=4000)
    on_ray = ["--ray", cluster.address, "--cache-dir", tmp_path / "shared"]
    assert run(recipe, *on_ray)[::2] == (0, "")
    assert not ran_here.exists()
    run(recipe, "--cache-dir", tmp_path / "alone")
    assert ran_here.exists() and contents(tmp_path / "shared") == contents(tmp_path / "alone")

    status, _, err = run(recipe, *on_ray, "--tokenizer", f"{tmp_path}/own.py:Locked")
    assert status == 0 and "its tokenizer cannot be sent to Ray" in err
    jsonl(tmp_path / "a.jsonl", [*sentences(300), "poison"])
    assert run(recipe, *on_ray)[2].startswith("error: a.jsonl:301: Own.encode gives the id 300")
