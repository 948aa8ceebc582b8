"""A real S3 server on loopback: SeaweedFS, found as `weed` on PATH or in TOKENLOOM_TEST_WEED."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

KEY, SECRET = "test-key", "test-secret"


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
    import s3fs

    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [find_weed(), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=512", "-volume.max=100", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        port, deadline = ports["s3.port"], time.monotonic() + 120
        client = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")
        while True:
            try:
                socket.create_connection(("127.0.0.1", port), 1).close()
                if not client.exists(bucket):
                    client.mkdir(bucket)
                client.pipe_file(f"{bucket}/ready", os.urandom(1 << 20))  # too large to be kept without a volume
                break
            except OSError:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError((folder / "log").read_text()[-2000:]) from None
                time.sleep(0.2)
        yield port
    finally:
        server.kill()
        server.wait()
