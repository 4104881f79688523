"""Starting a worker process, fresh or forked, and waiting for it."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from pytest_qlora.lab.exchange import LOG
from pytest_qlora.lab.gpus import installed_gpus
from pytest_qlora.lab.jobs import Stack

# -P keeps the working directory off the path, where a folder called `datasets` would shadow the library.
_PYTHON = (sys.executable, "-P", "-m")
_EXIT_SECONDS = 60
"""How long a dismissed worker may take to exit before it is killed."""


class Process(Protocol):
    def poll(self, seconds: float) -> int | None:
        """Wait up to `seconds` for the exit status, which is negative for a signal. Return None if it still runs."""

    def kill(self) -> None: ...


class Fresh:
    """A worker in a new interpreter, which has imported nothing yet."""

    def __init__(self, folder: Path, environment: Mapping[str, str], locks: Sequence[int]) -> None:
        with (folder / LOG).open("wb") as log:
            # The worker inherits the locks, so the GPU stays claimed even if pytest is killed first.
            self._process = subprocess.Popen(
                [*_PYTHON, "pytest_qlora.lab.worker", str(folder)],
                env=environment,
                pass_fds=locks,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def poll(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class _ForkServer:
    """The parent's handle on a process that runs `worker/forkserver.py`."""

    def __init__(self, environment: Mapping[str, str], stack: Stack) -> None:
        self.kind = (dict(environment), stack)
        self.channel, theirs = socket.socketpair()
        with theirs:
            arguments = (str(theirs.fileno()), str(len(installed_gpus())), stack)
            self.process = subprocess.Popen(
                [*_PYTHON, "pytest_qlora.lab.worker.forkserver", *arguments],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def stop(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()


_servers: list[_ForkServer] = []
"""The fork servers that all runs in this process share, most recently used last. Each exits when its channel closes."""


def server_for(environment: Mapping[str, str], stack: Stack) -> _ForkServer:
    """Return the fork server for this environment and stack. Start it if need be, without waiting for its imports.

    The three most recently used servers are kept, which is as many as a gate needs.
    """
    usable = (server for server in _servers if server.kind == (environment, stack) and server.process.poll() is None)
    server = next(usable, None) or _ForkServer(environment, stack)
    _servers[:] = [*(other for other in _servers if other is not server), server]
    if len(_servers) > 3:
        _servers.pop(0).stop()
    return server


class Forked:
    """A worker forked from a server that has already imported the libraries, which saves about ten seconds."""

    def __init__(
        self, folder: Path, environment: Mapping[str, str], locks: Sequence[int], stack: Stack, *, stay: bool = False
    ) -> None:
        """With `stay`, the worker then waits for `submit` or `dismiss`, and its server forks no other meanwhile."""
        self._server = server_for(environment, stack)
        self._pid: int | None = None
        self._status: int | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._server.channel, [_message(folder)], [theirs.fileno(), *locks])
        if not stay:
            self._socket.close()

    def poll(self, seconds: float) -> int | None:
        """Wait up to `seconds` for the request to finish, and return its exit status or None.

        The server sends the worker's process id, and later its exit status. A worker that stays sends one byte over its
        own socket after each successful request.
        """
        channel = self._server.channel
        while self._status is None:
            listening = [channel] if self._pid is None or self._socket.fileno() < 0 else [channel, self._socket]
            if not (ready := select.select(listening, [], [], seconds)[0]):
                return None
            if channel in ready:
                self._read_from_server()
                continue
            with contextlib.suppress(OSError):
                if self._socket.recv(1):
                    return 0
            self._socket.close()
        return self._status

    def _read_from_server(self) -> None:
        try:
            number = int(self._server.channel.recv(8, socket.MSG_WAITALL))
        except (OSError, ValueError):  # The server itself was killed.
            self.kill()
            return
        if self._pid is None:
            self._pid = number
        else:
            self._status = number
            self._socket.close()

    def submit(self, folder: Path) -> bool:
        """Send another request to a worker that stayed. Return False if the worker has exited."""
        if self.poll(0) is None:
            with contextlib.suppress(OSError):
                self._socket.sendall(_message(folder))
                return True
        return False

    def dismiss(self) -> None:
        """Tell the worker to exit, and wait until it has, so that its memory is free."""
        self._socket.close()
        if self.poll(_EXIT_SECONDS) is None:
            self.kill()

    def kill(self) -> None:
        if self._pid is not None and self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._status = -signal.SIGKILL
        self._socket.close()
        self._server.stop()


def _message(folder: Path) -> bytes:
    return os.fsencode(f"{folder}\0{Path.cwd()}")
