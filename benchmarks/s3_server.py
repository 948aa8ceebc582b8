"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, as `weed` on PATH or in TOKENLOOM_TEST_WEED."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

KEY, SECRET = "test-key", "test-secret"
MISSING = "SeaweedFS is not installed: put `weed` on PATH, or name it in TOKENLOOM_TEST_WEED"


def find_weed():
    return os.environ.get("TOKENLOOM_TEST_WEED") or shutil.which("weed")


def environment(port):
    """Test credentials and a loopback endpoint, with no look-up of instance metadata or of the user's own settings."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(folder, bucket="bucket"):
    """Yields the port, once the bucket can be written."""
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [find_weed(), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=512", "-volume.max=100", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    command += ["-master.electionTimeout=1s", "-master.heartbeatInterval=100ms"]  # a lone master elects itself sooner
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        with mock.patch.dict(os.environ, environment(ports["s3.port"])):
            if not _becomes_ready(server, ports["s3.port"], bucket):
                raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()
        for port in ports.values():  # it names these by its ports, and a kill leaves them behind
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)


def _becomes_ready(server, port, bucket):
    """It answers well before it has a volume to write to, so only an object that is read back counts."""
    import s3fs
    from botocore.exceptions import BotoCoreError

    limits = {"read_timeout": 30, "retries": {"total_max_attempts": 1}}
    client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, config_kwargs=limits)
    deadline, data = time.monotonic() + 180, os.urandom(1 << 20)  # too large to be kept without a volume
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError, BotoCoreError):
            socket.create_connection(("127.0.0.1", port), 1).close()
            if not client.exists(bucket):
                client.mkdir(bucket)
            for _ in range(4):  # the first may get through just before a new master holds up writes for 15 s
                client.pipe_file(f"{bucket}/ready", data)
            if client.cat_file(f"{bucket}/ready") == data:
                return True
        time.sleep(0.2)
    return False


@contextlib.contextmanager
def serving():
    """A server in a temporary folder, with this process and its children set up for it and for no other."""
    with tempfile.TemporaryDirectory(prefix="s3-") as name, running(Path(name)) as port:
        others = {key: value for key, value in os.environ.items() if not key.startswith(("AWS_", "LIGHTNING_"))}
        with mock.patch.dict(os.environ, others | environment(port), clear=True):
            yield
