"""Shares measurements between several GPUs and hosts, through pytest-xdist."""

import os
import re
import shlex
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import pytest

from pytest_qlora.core.files import text_digest
from pytest_qlora.core.paths import OUTPUT_FOLDER
from pytest_qlora.harness.state import STATE
from pytest_qlora.lab.gpus import installed_gpus, visible_gpus
from pytest_qlora.lab.sharing import CHUNK, Relay, SharingWorkers, unpack


class SharedStore:
    """The controller's store of job results, which hosts that share no disk reach through `lab.sharing.Relay`.

    A host claims the name of a result, writes its archive and releases the claim. Other hosts can then read it.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="qlora-store-")
        self._lock = threading.Lock()
        self._claims: dict[str, object] = {}
        self._ready: set[str] = set()

    def serve(self, channel: Any) -> None:
        """Answer one host's requests. This happens in execnet's thread for that host, since xdist uses the main one."""

        def answer(request: tuple[Any, ...] | None) -> None:
            if request is None:  # The host has disconnected, so free its claims for other hosts.
                with self._lock:
                    self._claims = {name: owner for name, owner in self._claims.items() if owner is not channel}
                return
            verb, *arguments = request
            try:
                with self._lock:
                    reply = (True, getattr(self, f"_{verb}")(channel, *arguments))
            except OSError as error:
                reply = (False, str(error))
            channel.send(reply)

        channel.setcallback(answer, endmarker=None)

    def _file(self, name: str) -> Path:
        return Path(self._folder.name, text_digest(name))

    def _claim(self, owner: object, names: list[str]) -> list[str] | None:
        """Claim the missing results and return the names of the ready ones, or None if another host has a claim."""
        if any(self._claims.get(name, owner) is not owner for name in names):
            return None
        for name in set(names) - self._ready:
            self._claims[name] = owner
            self._file(name).unlink(missing_ok=True)
        return [name for name in names if name in self._ready]

    def _write(self, owner: object, name: str, chunk: bytes) -> None:
        with self._file(name).open("ab") as file:
            file.write(chunk)

    def _release(self, owner: object, name: str, complete: bool) -> None:
        if self._claims.get(name) is owner:
            del self._claims[name]
            self._ready |= {name} if complete else set()

    def _read(self, owner: object, name: str, offset: int) -> bytes:
        with self._file(name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK)

    def close(self, output: Path) -> None:
        """Unpack the candidate and the package into `output`, where they can be promoted, and delete the store."""
        with self._folder:
            for name in self._ready:
                if re.fullmatch(r"(candidates|packages)/[0-9a-f]+", name):
                    unpack(self._file(name), None, output / name)


def _is_remote(spec: Any) -> bool:
    return not spec.popen or bool(spec.chdir)


class Controller:
    """The plugin of xdist's controller. It numbers each host's workers, and runs the store if any worker is remote."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.state, self.started = config, config.stash[STATE], time.time()
        self.store: SharedStore | None = None
        self.indexes: dict[int, int] = {}
        # xdist would try to reconnect to a dead host and end in a traceback. The decision is HOLD either way.
        remote = any("socket=" in spec or "ssh=" in spec for spec in config.getoption("tx", None) or [])
        if remote and config.getoption("maxworkerrestart") is None:
            config.option.maxworkerrestart = "0"

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: list[Any]) -> None:
        hosts = [spec.ssh or (spec.socket or "").rpartition(":")[0] for spec in specs]
        self.indexes = {id(spec): hosts[:index].count(hosts[index]) for index, spec in enumerate(specs)}
        if any(map(_is_remote, specs)):
            self.store = SharedStore()
            if not (self.config.getoption("rsyncdir", None) or self.config.getini("rsyncdirs")):
                self._pass_paths_as_options()

    def _pass_paths_as_options(self) -> None:
        """Rewrite the command line so that no path is an argument by itself.

        xdist refuses such a path unless it copies the folder to the hosts, and it has deprecated that copying.
        """
        given, paths = self.config.invocation_params, []
        arguments: list[str] = []
        for argument in map(str, given.args):
            if argument in self.config.option.file_or_dir and "::" not in argument:
                paths.append(os.path.relpath(given.dir / argument, given.dir))
            elif arguments and arguments[-1].startswith("--") and "=" not in arguments[-1] and os.path.exists(argument):
                arguments[-1] += f"={argument}"
            else:
                arguments.append(argument)
        arguments += ["--rootdir=.", f"--override-ini=testpaths={shlex.join(paths)}"] if paths else []
        self.config.invocation_params = type(given)(args=arguments, plugins=given.plugins, dir=given.dir)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        node.workerinput["qlora_place"] = self.indexes.get(id(spec), 0)
        # Local workers share a cache. With the same start time, they run each measurement once under --qlora-fresh.
        if not _is_remote(spec):
            node.workerinput["qlora_started"] = self.started
        if self.store:
            node.workerinput["qlora_store"] = channel = node.gateway.newchannel()
            self.store.serve(channel)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.state.usage_error = self.state.usage_error or getattr(node, "workeroutput", {}).get("qlora_usage_error")
        if error:
            self.state.problems.append("a pytest worker crashed or was cut off")

    def pytest_sessionfinish(self) -> None:
        if self.store:
            try:
                self.store.close(self.state.recipe_file.parent / OUTPUT_FOLDER)
            except OSError as error:
                self.state.problems.append(f"the package could not be kept on the controller: {error.strerror}")


class Worker:
    """The plugin of an xdist worker. It picks the worker's GPU, and shares its measurements with other workers."""

    def __init__(self, config: pytest.Config, given: dict[str, Any]) -> None:
        self.state, self.index_on_host = config.stash[STATE], given.get("qlora_place", 0)
        self.channel = given.pop("qlora_store", None)
        self.relay = Relay(self._ask) if self.channel is not None else None
        self.first_gpu: str | None = None
        self.environment = pytest.MonkeyPatch()
        config.add_cleanup(self.environment.undo)  # A socket server reuses this process for the next run.

    def _ask(self, *request: Any) -> Any:
        self.channel.send(request)
        succeeded, reply = self.channel.receive()
        if not succeeded:
            raise OSError(f"on the controller: {reply}")
        return reply

    @pytest.hookimpl(wrapper=True)  # Pick the GPU before `collection` opens the lab, and set up sharing after.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Any:
        if any(item.get_closest_marker("contract") for item in items) and len(gpus := visible_gpus()) > 1:
            self.environment.setenv("CUDA_VISIBLE_DEVICES", gpus[self.index_on_host % len(gpus)])
            self.first_gpu = gpus[0] if len({gpu.name for gpu in installed_gpus()}) <= 1 else None
        yield
        if (lab := self.state.lab) and (self.relay or self.first_gpu):
            lab.workers = SharingWorkers(lab.workers, like_gpu=self.first_gpu, relay=self.relay, output=lab.output)

    def pytest_runtest_logfinish(self) -> None:
        """Send the trained candidate and any package to the controller, unless it has them already."""
        if not self.relay or not (lab := self.state.lab):
            return
        folders = {Path(name).parent for name in lab.subjects if name.startswith("packages/")}
        if (candidate := lab.candidate) and candidate.path.parent == lab.output / "candidates":
            folders.add(candidate.path.relative_to(lab.output))
        for folder in sorted(folders):
            if not self.relay.claim([str(folder)]):
                self.relay.send(str(folder), None, lab.output / folder)
