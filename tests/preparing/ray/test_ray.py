"""`prepare --ray` on a real cluster of three nodes, all on loopback."""

import contextlib
import importlib.util
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import web_server
from corpora import jsonl, sentences, shards

from benchmarks import s3_server
from tokenloom.cli.prepare import with_ray_address
from tokenloom.preparing.progress import Progress
from tokenloom.preparing.ray import driver, session

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")
psutil = pytest.importorskip("psutil")
COMMAND = [sys.executable, "-m", "tokenloom", "prepare"]


def add_node(cluster, cores=1):
    places = {"node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}
    with session.without_dashboard_process():
        return cluster.add_node(num_cpus=cores, num_gpus=0, resources={"TPU": 0}, **places)


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    """This process is connected to it, so that the workers last from one test to the next."""
    port = request.getfixturevalue("s3_port") if s3_server.find_weed() else 1
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:  # for Ray's sockets
        own = {"RAY_TMPDIR": short, "TOKENLOOM_CACHE": str(tmp_path_factory.mktemp("nodes"))}
        own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "test-token"}
        for name, value in (session.ON_LOOPBACK | s3_server.environment(port) | own).items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        cluster = Cluster()
        try:
            for cores in (0, 1, 1):
                add_node(cluster, cores)
            ray.init(cluster.address, log_to_driver=False)
            with session.notices_on_stderr():
                yield cluster
        finally:
            started = processes(cluster)
            ray.shutdown()
            cluster.shutdown()
            end(started)


def processes(cluster, node=None):
    nodes = [node] if node else cluster.list_all_nodes()
    tops = [info.process.pid for node in nodes for infos in node.all_processes.values() for info in infos]
    found = []
    for pid in tops:
        with contextlib.suppress(psutil.Error):
            found += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return found


def end(started):
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()


def listening(started):
    hosts = set()
    for process in started:
        with contextlib.suppress(psutil.Error):
            hosts |= {one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    return {host.removeprefix("::ffff:") for host in hosts}


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def built(result):
    return sum(source["shards_built"] for source in result["sources"].values())


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_shards_and_stores_are_those_of_a_local_run(cluster, run, corpus, tmp_path, contents, place, request):
    shared = request.getfixturevalue("s3") if place == "s3" else tmp_path / "shared"
    status, result, err = run(corpus, "--ray", cluster.address, "--cache-dir", shared)
    assert (status, err) == (0, "")
    local = run(corpus, "--cache-dir", tmp_path / "alone")[1]
    assert contents(shared) == contents(tmp_path / "alone")
    assert built(result) == built(local) > 10
    assert result["sources"]["web"]["counts"] == local["sources"]["web"]["counts"]
    assert result["sources"]["web"]["counts"]["duplicates"] == 200
    assert listening(processes(cluster)) == {"127.0.0.1"}


def test_workers_read_object_storage_and_this_process_tokenizes_nothing(cluster, run, s3, tmp_path, monkeypatch):
    import s3fs

    from tokenloom.kinds.text.encoder import TextEncoder

    s3fs.S3FileSystem().put_file(str(jsonl(tmp_path / "a.jsonl", sentences(500))), f"{s3}/a.jsonl")
    monkeypatch.setattr(TextEncoder, "encode", None)
    status, result, _ = run(s3, "--tokenizer", "bytes", "--set", "shard_bytes=5000", "--ray", cluster.address)
    assert (status, result["sources"]["data"]["splits"]["train"]["documents"]) == (0, 500)


def test_a_bad_record_gives_the_message_of_a_local_run(cluster, run, make_recipe, tmp_path):
    jsonl(tmp_path / "a.jsonl", [*sentences(400), b"{broken", *sentences(400, 1)])
    recipe = make_recipe({"web": {"files": "a.jsonl"}}, shard_bytes=4000)
    status, _, err = run(recipe, "--ray", cluster.address)
    assert (status, err.count("\n")) == (2, 1)
    assert err.startswith("error: a.jsonl:401: ")
    assert err == run(recipe, "--cache-dir", tmp_path / "alone")[2]


@pytest.fixture
def project(tmp_path, make_recipe, monkeypatch):
    """Writes a map with a helper. The nodes lack its folder, which is moved away while they work."""
    finish = driver._Run.finish

    def without_the_folder(self, tasks):
        (tmp_path / "code").rename(tmp_path / "away")
        try:
            return finish(self, tasks)
        finally:
            (tmp_path / "away").rename(tmp_path / "code")

    def write(helper):
        (tmp_path / "code/ray_helper.py").write_text(f"import os, pathlib\ndef tidy(text):\n    return {helper}\n")
        return make_recipe({"web": {"files": "a.jsonl", "map": "code/clean.py:fix"}}, shard_bytes=4000)

    monkeypatch.setattr(driver._Run, "finish", without_the_folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    jsonl(tmp_path / "a.jsonl", sentences(400))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/clean.py").write_text("import ray_helper\nfix = lambda record: ray_helper.tidy(record['text'])\n")
    return write


def test_a_map_is_sent_with_its_files_and_again_once_they_are_edited(cluster, run, project, tmp_path, contents):
    for number, helper in enumerate(["text.upper().split()", "text.title().split()"]):
        status, _, err = run(project(helper), "--ray", cluster.address, "--cache-dir", tmp_path / f"shared{number}")
        assert (status, err) == (0, "")
        run(tmp_path / "recipe.yaml", "--cache-dir", tmp_path / f"alone{number}")
        assert contents(tmp_path / f"shared{number}") == contents(tmp_path / f"alone{number}")


@pytest.mark.parametrize(
    ("helper", "message"),
    [
        (
            "text + pathlib.Path(__file__).with_name('end.txt').read_text()",
            "Every node needs the packages and the data",
        ),
        ("os._exit(1) if text.startswith('0.399') else text", "a.jsonl:400: map ended its process on this record"),
    ],
)
def test_a_map_that_fails_on_the_nodes_is_named(cluster, run, project, tmp_path, monkeypatch, helper, message):
    monkeypatch.setattr(driver, "_RETRIES", 1)
    (tmp_path / "code/end.txt").write_text("!")
    status, _, err = run(project(helper), "--ray", cluster.address, "--set", "on_error=skip")
    assert status == 2
    assert message in err


@pytest.mark.parametrize("outlive_the_run", [False, True])
def test_a_bad_record_ends_the_tasks_that_wait(
    cluster, run, make_recipe, tmp_path, cache, monkeypatch, outlive_the_run
):
    """They are many and short, so that some finish at the very moment when the driver stops them."""
    import ray

    monkeypatch.setattr(driver, "_STOP_SECONDS", 0 if outlive_the_run else 120)
    jsonl(tmp_path / "in/first.jsonl", [b"{broken" + b" " * 3000])  # the longest task, which starts first
    jsonl(tmp_path / "in/rest.jsonl", [f"{number} " * 500 for number in range(100, 400)])
    status, _, err = run(make_recipe({"web": {"files": "in"}}, shard_bytes=2000), "--ray", cluster.address)
    assert (status, err.count("\n")) == (2, 1), err
    assert "first.jsonl:1: " in err
    until(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"] and not busy(cluster))
    assert len(shards(cache)) < 150
    assert not list(cache.glob("tmp/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, for a path that each process sees differently")
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["a.jsonl", "--cache-dir", "/proc/self/cwd/unshared"], "does not share this cache. Set cache_dir"),
        (["a.jsonl", "--cache-dir", "memory://unshared"], "does not share this cache. Give every node"),
        (["/proc/self/cwd/a.jsonl"], "has no /proc/self/cwd/a.jsonl"),
    ],
)
def test_what_the_workers_do_not_share_is_named(cluster, run, tmp_path, monkeypatch, keys, message):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "a.jsonl", sentences(5))
    status, _, err = run(*keys, "--tokenizer", "bytes", "--ray", cluster.address)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


@pytest.fixture
def stalled(make_recipe, monkeypatch):
    """A recipe of one task of many shards, whose server stalls midway until `go` is set."""
    rng = random.Random(0)
    with web_server.running() as server:
        server.files["a.csv"] = "\n".join(["id,text", *(f"1,{rng.randbytes(500).hex()}" for _ in range(3000))]).encode()
        server.reached, server.go = threading.Event(), threading.Event()

        def stall(handler):
            if int(handler.headers.get("Range", "bytes=0-")[6:].partition("-")[0]) > 2 << 20:
                server.reached.set()
                server.go.wait(120)

        server.before = stall
        server.recipe = make_recipe({"web": {"files": f"{server.url}/a.csv"}}, shard_bytes=400_000)
        yield server
        server.go.set()


def titled(started, title):
    for process in started:
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                return process
    return None


def busy(cluster):
    """The node and the process that run a task."""
    for node in cluster.worker_nodes:
        if process := titled(processes(cluster, node), "ray::run_task"):
            return node, process
    return None


def test_a_killed_tracker_stops_no_task(cluster, run, make_recipe, tmp_path, cache):
    """Tasks begin all the time here, and each begins by asking it."""
    jsonl(tmp_path / "a.jsonl", [f"{number} " * 500 for number in range(100, 200)])
    with ThreadPoolExecutor(1) as pool:
        recipe = make_recipe({"web": {"files": "a.jsonl"}}, shard_bytes=2000)
        running = pool.submit(run, recipe, "--ray", cluster.address)
        until(lambda: shards(cache) and titled(processes(cluster), "ray::Tracker")).kill()
        assert len(shards(cache)) < 100
        status, result, err = running.result(120)
    assert (status, built(result)) == (0, 100), err


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_killed_worker_loses_only_unfinished_shards(cluster, run, stalled, cache, tmp_path, contents, victim):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, stalled.recipe, "--ray", cluster.address)
        assert stalled.reached.wait(120)
        finished, (node, worker) = shards(cache), until(lambda: busy(cluster))
        lost = processes(cluster, node) if victim == "node" else [worker]
        if victim == "node":
            cluster.remove_node(node, allow_graceful=False)
        end(lost)
        stalled.go.set()
        assert running.result(120)[0] == 0
    assert finished
    assert finished.items() < shards(cache).items()
    run(stalled.recipe, "--cache-dir", tmp_path / "alone")
    assert contents(cache) == contents(tmp_path / "alone")


def test_a_killed_driver_loses_only_unfinished_shards(cluster, run, stalled, cache):
    with subprocess.Popen([*COMMAND, stalled.recipe, "--ray", cluster.address]) as driver:
        try:
            assert stalled.reached.wait(120)
        finally:
            driver.kill()
    until(lambda: not busy(cluster))
    finished = shards(cache)
    stalled.go.set()
    status, result, _ = run(stalled.recipe, "--ray", cluster.address)
    assert (status, built(result)) == (0, len(shards(cache)) - len(finished))
    assert finished
    assert finished.items() < shards(cache).items()


def test_progress_moves_while_a_task_runs(cluster, run, stalled, monkeypatch):
    steps = []
    monkeypatch.setattr(Progress, "advance", lambda self, size: steps.append(size))
    heard, show, stall = threading.Event(), driver._Run._show, stalled.before
    monkeypatch.setattr(driver._Run, "_show", lambda *arguments: heard.set() or show(*arguments))

    def slowly(handler):
        if busy(cluster):  # a worker reports once a second, from when its first report has been answered
            heard.wait(120)
            time.sleep(1)
        stall(handler)

    stalled.before = slowly
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, stalled.recipe, "--ray", cluster.address)
        until(lambda: steps)
        stalled.go.set()
        assert running.result(120)[0] == 0
    assert sum(steps) == len(stalled.files["a.csv"])


def test_without_an_address_a_cluster_starts_on_loopback_outlasts_a_worker_and_ends(stalled, cache):
    short = tempfile.mkdtemp()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"RAY_TMPDIR": short, "TOKENLOOM_WORKERS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = []
    with subprocess.Popen([*COMMAND, "--ray", stalled.recipe, "--json"], env=environment, **pipes) as driver:
        try:
            assert stalled.reached.wait(120)
            started = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            assert listening(started) == {"127.0.0.1"}
            assert not [one for one in started if "dashboard.py" in " ".join(one.cmdline())]
            (worker,) = [one for one in started if "ray::run_task" in " ".join(one.cmdline())]
            worker.kill()
            stalled.go.set()
            out, err = driver.communicate(timeout=120)
            assert (driver.returncode, json.loads(out)["sources"]["web"]["status"]) == (0, "built"), err
            until(lambda: not [one for one in started if one.is_running() and one.status() != psutil.STATUS_ZOMBIE])
        finally:
            driver.kill()
            end(started)
            shutil.rmtree(short, ignore_errors=True)


def test_an_address_without_a_cluster_is_refused_and_a_hit_needs_none(run, corpus):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        command = [*COMMAND, corpus, "--ray", f"127.0.0.1:{unused.getsockname()[1]}"]
        environment = os.environ | session.ON_LOOPBACK
        refused = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
        assert "cannot connect to Ray" in refused.stderr
        run(corpus)
        assert subprocess.run(command, env=environment, capture_output=True, timeout=120).returncode == 0


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("r.yaml --ray", "r.yaml --ray=local"),
        ("--ray r.yaml", "--ray=local r.yaml"),
        ("--ray --json r.yaml", "--ray=local --json r.yaml"),
        ("--ray s3://bucket/a", "--ray=local s3://bucket/a"),
        ("--ray head:6379 r.yaml", "--ray head:6379 r.yaml"),
        ("--ray auto r.yaml", "--ray auto r.yaml"),
    ],
)
def test_the_address_may_be_left_out(given, meant):
    assert with_ray_address(given.split()) == meant.split()


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_workers_assemble_a_large_store_as_a_local_run_does(
    cluster, run, make_recipe, tmp_path, contents, monkeypatch, place, request
):
    from tokenloom.preparing import large_splits, survey
    from tokenloom.store import fingerprint

    shared = request.getfixturevalue("s3") if place == "s3" else tmp_path / "shared"
    monkeypatch.setattr(fingerprint, "MOST_STREAMED", 100)
    monkeypatch.setattr(driver, "_KEYS_AT_ONCE", 2)
    monkeypatch.setattr(survey, "RUN_SHARDS", 2)
    monkeypatch.setattr(large_splits, "RUN_SHARDS", 2)
    jsonl(tmp_path / "a.jsonl", sentences(400))
    recipe = make_recipe({"web": {"files": "a.jsonl", "holdout": 0.1}}, shard_bytes=1500)
    assert built(run(recipe, "--cache-dir", tmp_path / "alone")[1]) > 10
    monkeypatch.setattr(survey, "_open", None)  # so that only the workers can open a shard
    status, _, err = run(recipe, "--ray", cluster.address, "--cache-dir", shared)
    assert status == 0, err
    assert contents(shared) == contents(tmp_path / "alone")


def test_near_copies_and_test_items_go_as_in_a_local_run(cluster, run, make_recipe, tmp_path):
    pages = [" ".join(random.Random(n).choices(["warp", "weft", "reed", "heddle", "shed"], k=60)) for n in range(60)]
    jsonl(tmp_path / "a.jsonl", [*pages, *(f"{page} again" for page in pages[:20])])
    jsonl(tmp_path / "b.jsonl", pages[30:35])
    jsonl(tmp_path / "test.jsonl", [pages[40]])
    web = {"files": "a.jsonl", "dedupe": "near", "dedupe_against": ["wiki"], "decontaminate": "test.jsonl"}
    recipe = make_recipe({"web": web, "wiki": {"files": "b.jsonl"}}, shard_bytes=4000)
    on_ray = run(recipe, "--ray", cluster.address, "--cache-dir", tmp_path / "shared")[1]["sources"]["web"]
    alone = run(recipe, "--cache-dir", tmp_path / "alone")[1]["sources"]["web"]
    assert (on_ray["splits"], on_ray["counts"]) == (alone["splits"], alone["counts"])
    assert [on_ray["counts"][name] for name in ("near_copies", "in_another_source", "contaminated")] == [20, 5, 1]
