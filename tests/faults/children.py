"""Runs what may be killed, crash or hang in processes of its own."""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_CALL = (
    "import importlib, json, os, pathlib, sys, warnings; warnings.simplefilter('ignore');"
    "os.fsync = lambda descriptor: None;"  # none of these tests cuts the power
    "found = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])();"
    "pathlib.Path('result.json').write_text(json.dumps(found))"
)


def in_new_python(function, folder):
    """The function's result. It runs in the folder, in a process that has no threads and so can fork."""
    folders = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}
    environment["TOKENLOOM_CACHE"] = str(folder / "cache")
    command = [sys.executable, "-X", "faulthandler", "-c", _CALL, function.__module__, function.__name__]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{done.stdout[-500:]}\n{done.stderr[-4000:]}"
    return json.loads((folder / "result.json").read_bytes())


def fork(function):
    """Starts the function. Returns what waits for it, and gives its status (or minus the signal) and output."""
    output = tempfile.TemporaryFile()  # noqa: SIM115
    sys.stdout.flush()
    reader, writer = os.pipe()  # a limit on the size of files does not bind a pipe
    if not (child := os.fork()):
        status = 99
        try:
            os.dup2(output.fileno(), 1)
            os.dup2(writer, 2)
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(120)
            status = function() or 0
            sys.stdout.flush()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    os.close(writer)

    def wait():
        with open(reader, errors="replace") as errors, output:
            said = errors.read()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            output.seek(0)
            return {"status": status, "out": output.read().decode(), "err": said}

    return wait


def without_output(function):
    def run():
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            return function()

    return run
