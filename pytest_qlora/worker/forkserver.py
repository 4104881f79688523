"""A process that imports the training stack once and forks a worker for each request."""

import contextlib
import gc
import importlib
import os
import socket
import sys
from pathlib import Path

from pytest_qlora.core.exchange import LOG
from pytest_qlora.worker.serve import serve

_STACK = ("torch", "networkx", "datasets", "transformers.trainer", "peft", "trl.trainer.sft_trainer")


def _preload(*, gpu: bool) -> None:
    """CUDA does not survive a fork, so nothing here may start it. Importing bitsandbytes would."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with contextlib.suppress(Exception):  # A worker will hit the same error, and report it.
        for module in _STACK if gpu else (*_STACK, "bitsandbytes"):
            importlib.import_module(module)
        # Builds a table of every architecture, which otherwise takes a second of each model's load.
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    gc.freeze()


def _a_fork_can_start_cuda() -> bool:
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            sys.modules["torch"].cuda.init()
            os._exit(0)
        os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def main(channel: socket.socket, *, gpu: bool) -> None:
    _preload(gpu=gpu)
    forkable = not gpu or _a_fork_can_start_cuda()
    while True:
        message, locks, _, _ = socket.recv_fds(channel, 65536, 250)
        if not message:
            return
        folder, _, directory = os.fsdecode(message).partition("\0")
        if (pid := os.fork()) == 0:
            channel.close()
            os.chdir(directory)
            with Path(folder, LOG).open("wb") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            if not forkable:  # Received descriptors stay open across exec, so the locks are kept.
                os.execv(sys.executable, [sys.executable, "-P", "-m", "pytest_qlora.worker", folder])
            os._exit(serve(Path(folder)))
        for lock in locks:
            os.close(lock)
        channel.sendall(b"%8d" % pid)
        channel.sendall(b"%8d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    with contextlib.suppress(OSError, KeyboardInterrupt):  # The parent has gone.
        gpus = int(sys.argv[2]) if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else 0
        main(socket.socket(fileno=int(sys.argv[1])), gpu=gpus > 0)
    os._exit(0)
