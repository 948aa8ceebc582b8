import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
sys.path[:0] = [str(HERE), str(EXAMPLES)]

# Read when the frameworks are imported.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "JAX_PLATFORMS": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Threads gain nothing on models this small, and on a busy machine they wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def launch():
    """Runs a script whose ranks meet on loopback, under torchrun unless it starts them itself."""

    def run(script, *arguments, torchrun=True):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        environment = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")} | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), str(EXAMPLES), os.environ.get("PYTHONPATH")])),
        }
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
        command = [sys.executable, *launcher * torchrun, str(script), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            try:
                output = process.communicate(timeout=900)
            finally:
                process.terminate()  # unlike a kill, lets torchrun end its ranks
        return subprocess.CompletedProcess(command, process.returncode, *output)

    return run
