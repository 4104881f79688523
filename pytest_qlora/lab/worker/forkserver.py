"""A process that imports the libraries once and forks a worker for each request."""

import contextlib
import gc
import importlib
import os
import socket
import sys
from pathlib import Path

from pytest_qlora.lab.exchange import LOG
from pytest_qlora.lab.worker.serve import serve

_PLAIN = ("torch", "networkx", "peft", "transformers.models.auto.tokenization_auto")
_STACKS = {
    "plain": _PLAIN,
    "training": (*_PLAIN, "datasets", "transformers.trainer", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"),
}
_FOR_BITSANDBYTES = ("torch._inductor.compile_fx", "torch._dynamo.backends.debugging")
"""On a GPU these are preloaded in place of bitsandbytes. They take nearly all of its import time."""


def main(channel: socket.socket, stack: str, *, gpu: bool) -> None:
    """Fork a worker for each request on `channel`, and send back its process id and then its exit status."""
    _preload(stack, gpu=gpu)
    forkable = not gpu or _a_fork_can_start_cuda()
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, 65536, 250)
        if not message:
            return
        if (pid := os.fork()) == 0:
            channel.close()
            folder = _enter(message)
            if not forkable:  # Received descriptors stay open across exec, so the locks are kept.
                os.execv(sys.executable, [sys.executable, "-P", "-m", "pytest_qlora.lab.worker", str(folder)])
            os._exit(_work(folder, socket.socket(fileno=descriptors[0])))
        for descriptor in descriptors:
            os.close(descriptor)
        channel.sendall(b"%8d" % pid)
        channel.sendall(b"%8d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _preload(stack: str, *, gpu: bool) -> None:
    """Import the stack's libraries without starting CUDA, which does not survive a fork.

    On a GPU, importing bitsandbytes would start CUDA, so each worker imports it itself.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()  # Importing makes millions of objects and hardly any garbage.
    with contextlib.suppress(Exception):  # A worker will hit the same error, and report it.
        for module in (*_STACKS[stack], *(_FOR_BITSANDBYTES if gpu else ["bitsandbytes"])):
            importlib.import_module(module)
        # This builds a table of every architecture, which would otherwise add a second to each model's load.
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()
    gc.enable()


def _a_fork_can_start_cuda() -> bool:
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            sys.modules["torch"].cuda.init()
            os._exit(0)
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _enter(message: bytes) -> Path:
    """Switch to a request's working directory and log file, and return the request's folder."""
    folder, _, directory = os.fsdecode(message).partition("\0")
    os.chdir(directory)
    with Path(folder, LOG).open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    return Path(folder)


def _work(folder: Path, parent: socket.socket) -> int:
    """Serve a request, then any more that arrive over the socket, until one fails or the parent closes the socket."""
    while (status := serve(folder)) == 0:
        try:
            parent.sendall(b".")
            if not (message := parent.recv(65536)):
                break
        except OSError:
            break
        folder = _enter(message)
    return status


if __name__ == "__main__":
    with contextlib.suppress(OSError, KeyboardInterrupt):  # The parent has gone.
        gpus = int(sys.argv[2]) if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else 0
        main(socket.socket(fileno=int(sys.argv[1])), sys.argv[3], gpu=gpus > 0)
    os._exit(0)
