"""Connects to a Ray cluster, or starts one that stays on this machine."""

import contextlib
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

from tokenloom.cores import count_cores
from tokenloom.errors import TokenloomError
from tokenloom.storage.urls import patience, shown

LOCAL = "local"
# Without the second, Ray listens on every interface, and learns its address by connecting a socket to 8.8.8.8.
ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Where Ray finds a TPU, it asks Google's metadata service about it.
NO_ACCELERATORS: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}


@contextlib.contextmanager
def session(address: str) -> Iterator[Any]:
    """Yields the ray module, connected. A connection that the caller has made already is used and left open."""
    with _environment(_private_settings() if address == LOCAL else {}):
        try:
            import ray
        except ImportError:
            raise TokenloomError("--ray needs Ray, which is not installed. Run: pip install ray") from None
        if ray.is_initialized():
            yield ray
            return
        with notices_on_stderr():
            try:
                _connect(ray, address)
                yield ray
            finally:
                ray.shutdown()


@contextlib.contextmanager
def notices_on_stderr() -> Iterator[None]:
    """Ray tells of a dead worker on stdout, which is for results."""
    from ray._private import worker

    usual = worker.print_to_stdstream

    def on_stderr(data: dict[str, Any], *rest: Any, **named: Any) -> None:
        usual(data | {"is_err": True}, *rest, **named)

    with mock.patch.object(worker, "print_to_stdstream", on_stderr):
        yield


@contextlib.contextmanager
def without_dashboard_process() -> Iterator[None]:
    """A head node that is started inside has none. With the dashboard and usage reports both off, Ray still starts that
    process, which then asks three clouds' metadata services where it runs. No setting prevents it."""
    from ray._private import node, ray_constants

    with (
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # in case Ray was imported before
    ):
        yield


def _connect(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            with without_dashboard_process():
                small = {"object_store_memory": 256 << 20, "num_cpus": count_cores()}
                ray.init(LOCAL, include_dashboard=False, **small, **NO_ACCELERATORS, **quiet)
            return
        if place := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):  # Ray itself would try for many minutes
            socket.create_connection((place[1], int(place[2])), min(30, patience())).close()
        ray.init(address, **quiet)
    except Exception as error:  # Ray raises many kinds
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        if address == LOCAL:
            raise TokenloomError(f"Ray did not start ({cause}). Leave --ray out to use this machine's cores.") from None
        raise TokenloomError(
            f"{shown(address)}: cannot connect to Ray ({cause}). Check the address with `ray status`."
        ) from None


def _private_settings() -> dict[str, str]:
    """Other users of the machine can reach loopback too, so the cluster gets a token unless its owner has chosen."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return ON_LOOPBACK | ({} if "RAY_AUTH_MODE" in os.environ else token)


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
