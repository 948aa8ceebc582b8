"""Runs a map in a process of its own, whose end is an error here and not the end of the user's program.

The process imports this module, so it imports nothing heavy.
"""

import contextlib
import faulthandler
import io
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.user_code.chain import Chain
from tokenloom.user_code.imported import loaded_modules
from tokenloom.user_code.map_calls import Summary, pickled, summarize_to_send
from tokenloom.user_code.object_hash import hash_of_globals, imported_globals

_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from tokenloom.user_code.map_process import serve; serve()"
# A message is its kind, the size of its content in 8 bytes, and the content.
_QUESTION, _ANSWER, _FAILURE, _STDOUT, _STDERR = range(5)
_SOCKET_BYTES = 4 << 20
_EXIT_SECONDS = 2


class Died(Exception):
    """The process ended. The message says how."""

    def __init__(self, status: int, record: int | None) -> None:
        super().__init__(_ending(status))
        self.record = record
        """The number of the record that it was mapping, or None if it was at none."""


class MapProcess:
    """For one thread at a time. Only `kill` may be called from another. It also ends when it is no longer used."""

    def __init__(self, chain: bytes, is_check: bool = False) -> None:
        """`chain` is pickled. What a check prints is discarded, and its `hash()` is unlike that of other processes."""
        seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
        self._chain = chain
        self._is_check = is_check
        self._parent = os.getpid()
        self._socket, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as shared:
            for end in (self._socket, theirs):
                end.setblocking(True)
                with contextlib.suppress(OSError):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
            os.write(shared.fileno(), bytes(8))
            self._place = _shared_number(shared.fileno())
            descriptors = (theirs.fileno(), shared.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL if is_check else None,
                stderr=subprocess.DEVNULL if is_check else None,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONBREAKPOINT": "0"} | ({"PYTHONHASHSEED": seed} if is_check else {}),
                start_new_session=True,  # the parent decides what Ctrl-C means
            )
        self.close = weakref.finalize(self, _end, self._process, self._socket, self._parent)

    @property
    def is_open(self) -> bool:
        """Not so in a fork of the process that started it."""
        return self.close.alive and os.getpid() == self._parent

    def kill(self) -> None:
        """Closes it without a wait for what it is doing."""
        self._process.kill()
        self.close()

    def load(self) -> bool:
        """Returns whether the functions see the same globals there as here. Raises as `ask` does."""
        names, theirs = pickle.loads(self.ask(self._chain))
        return bool(theirs == hash_of_globals(names))

    def summarize(self, record: bytes) -> tuple[Summary, str | None]:
        """What the map makes of a pickled record, and the error if that is one. Raises as `ask` does."""
        result: tuple[Summary, str | None] = pickle.loads(self.ask(question(summarize_to_send, record)))
        return result

    def ask(self, content: bytes) -> bytes:
        """The pickled answer to a `question`. Raises Died, or a TokenloomError with what else went wrong there."""
        try:
            with contextlib.suppress(OSError):  # it has ended
                _send(self._socket, _QUESTION, content)
            while message := _receive(self._socket):
                kind, content = message
                if kind == _ANSWER:
                    return content
                if kind == _FAILURE:
                    raise TokenloomError(content.decode())
                if not self._is_check and (stream := sys.stdout if kind == _STDOUT else sys.stderr):
                    print(content.decode(errors="replace"), end="", file=stream, flush=True)
        except BaseException:  # its answer would be taken for that to the next question
            self.kill()
            raise
        self.close()
        raise Died(self._process.wait(), self._place[0] - 1 if self._place[0] else None)


def question(work: Callable[..., bytes], *arguments: object) -> bytes:
    """Asks for `work(steps, note, *arguments)`, which gives `note` the number of each record before it maps it."""
    return pickled((work, arguments))


def _end(process: "subprocess.Popen[bytes]", connection: socket.socket, parent: int) -> None:
    """Gives the process a moment to exit by itself, so that files which the functions have left open are written."""
    if os.getpid() == parent:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()
    connection.close()


def _ending(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    if status == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it got signal {-status}, {signal.strsignal(-status)}"


def _shared_number(descriptor: int) -> memoryview:
    """One more than the number of the record that is being mapped, or 0. It outlasts the process that writes it."""
    return memoryview(mmap.mmap(descriptor, 8)).cast("q")


def _send(connection: socket.socket, kind: int, content: bytes) -> None:
    connection.sendall(bytes([kind]) + len(content).to_bytes(8))
    connection.sendall(content)


def _receive(connection: socket.socket) -> tuple[int, bytes] | None:
    """The next message's kind and content, or None if the other process is gone."""

    def read(size: int) -> bytes:
        parts = []
        while size:  # mostly once, so a busy process waits for the GIL only once
            if not (part := connection.recv(size, socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    try:
        head = read(9)
        return head[0], read(int.from_bytes(head[1:]))
    except (EOFError, OSError):
        return None


class _Forwarded(io.RawIOBase):
    """A stream that is written to the parent's `sys.stdout` or `sys.stderr`, which may be a notebook's."""

    def __init__(self, send: Callable[[int, bytes], None], kind: int) -> None:
        self._send = send
        self._kind = kind
        self._process = os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._kind == _STDOUT else 2

    def write(self, data: Any) -> int:
        if os.getpid() != self._process:  # the function has forked
            return os.write(self.fileno(), data)
        self._send(self._kind, bytes(data))
        return len(data)


def serve() -> None:
    """Loads the chain that comes first, and then answers questions until its parent is gone."""
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)  # a copy would hide this process's end from its parent
    place = _shared_number(int(sys.argv[2]))
    del sys.argv[1:]
    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(RuntimeError):  # there is no stderr
        faulthandler.enable()
    sending = threading.Lock()
    is_loaded = False

    def send(kind: int, content: bytes) -> None:
        if is_loaded or kind in (_ANSWER, _FAILURE):  # the parent has printed all that loading prints
            with sending:
                _send(connection, kind, content)

    def note(number: int) -> None:
        place[0] = number + 1

    def answer(content: bytes) -> None:
        for stream in streams:
            stream.flush()
        place[0] = 0
        send(_ANSWER, content)

    streams = [
        io.TextIOWrapper(_Forwarded(send, kind), "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[type-var]
        for kind in (_STDOUT, _STDERR)
    ]
    sys.stdout, sys.stderr = streams
    questions = _questions(connection)
    try:
        chain: Chain = pickle.loads(next(questions))
        _send_by_value(loaded_modules())
        names = imported_globals([function for _, function in chain.steps])
        answer(pickled((names, hash_of_globals(names))))
        is_loaded = True
        with chain.running():
            for content in questions:
                work, arguments = pickle.loads(content)
                answer(work(chain.steps, note, *arguments))
    except Exception as error:  # loading runs the user's code
        with contextlib.suppress(OSError):
            send(_FAILURE, str(error).encode(errors="replace"))


def _questions(connection: socket.socket) -> Iterator[bytes]:
    while message := _receive(connection):
        yield message[1]


def _send_by_value(modules: Iterable[str]) -> None:
    """A result may hold an object of the user's own class, which a worker that gets it could not import."""
    import cloudpickle  # type: ignore[import-untyped, unused-ignore]

    for name in [*modules, *(name for name in sys.modules if name.startswith("tokenloom_user_"))]:
        if name.partition(".")[0] not in ("tokenloom", "cloudpickle"):
            with contextlib.suppress(ValueError):  # it is known under another name
                cloudpickle.register_pickle_by_value(sys.modules[name])


def end_with(parent: int) -> None:
    """Ends this process once its parent is gone."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
