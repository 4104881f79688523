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
_LEAVING_SECONDS = 60


class Process(Protocol):
    def poll(self, seconds: float) -> int | None:
        """The exit status, negative for a signal; None if it is still running after `seconds`."""

    def kill(self) -> None: ...


class Fresh:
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
"""Shared by every run in this process, the last used last. A server exits when its channel closes."""


def server_for(environment: Mapping[str, str], stack: Stack) -> _ForkServer:
    """Starts it if need be, and does not wait. Three are kept: for predicting, for measuring and for a clean load."""
    usable = (server for server in _servers if server.kind == (environment, stack) and server.process.poll() is None)
    server = next(usable, None) or _ForkServer(environment, stack)
    _servers[:] = [*(other for other in _servers if other is not server), server]
    if len(_servers) > 3:
        _servers.pop(0).stop()
    return server


class Forked:
    """A worker that has the libraries already imported, which saves about ten seconds."""

    def __init__(
        self, folder: Path, environment: Mapping[str, str], locks: Sequence[int], stack: Stack, *, stay: bool = False
    ) -> None:
        """With `stay`, it waits after its request for `submit` or `dismiss`, and its server starts no other."""
        self._server = server_for(environment, stack)
        self._pid: int | None = None
        self._status: int | None = None
        self._line, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._server.channel, [_message(folder)], [theirs.fileno(), *locks])
        if not stay:
            self._line.close()

    def poll(self, seconds: float) -> int | None:
        """The server sends the worker's process id, and later its exit status. A worker that stays reports itself."""
        channel = self._server.channel
        while self._status is None:
            listening = [channel] if self._pid is None or self._line.fileno() < 0 else [channel, self._line]
            if not (ready := select.select(listening, [], [], seconds)[0]):
                return None
            if channel in ready:
                self._hear_the_server()
                continue
            with contextlib.suppress(OSError):
                if self._line.recv(1):
                    return 0
            self._line.close()
        return self._status

    def _hear_the_server(self) -> None:
        try:
            number = int(self._server.channel.recv(8, socket.MSG_WAITALL))
        except (OSError, ValueError):  # The server itself was killed.
            self.kill()
            return
        if self._pid is None:
            self._pid = number
        else:
            self._status = number
            self._line.close()

    def submit(self, folder: Path) -> bool:
        """Give another request to a worker that stayed. False if it has gone after all."""
        if self.poll(0) is None:
            with contextlib.suppress(OSError):
                self._line.sendall(_message(folder))
                return True
        return False

    def dismiss(self) -> None:
        """Returns once the worker has gone, and its memory with it."""
        self._line.close()
        if self.poll(_LEAVING_SECONDS) is None:
            self.kill()

    def kill(self) -> None:
        if self._pid is not None and self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._status = -signal.SIGKILL
        self._line.close()
        self._server.stop()


def _message(folder: Path) -> bytes:
    return os.fsencode(f"{folder}\0{Path.cwd()}")
