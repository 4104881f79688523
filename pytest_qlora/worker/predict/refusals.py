"""What cannot be traced is refused by name, never guessed."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from pytest_qlora.core.errors import BadInput, CannotMeasure, QloraError
from pytest_qlora.core.jobs.plan import PlannedRun
from pytest_qlora.core.usercode import locate
from pytest_qlora.core.versions import other_versions
from pytest_qlora.worker import private_names

_OWN_KERNELS = {
    "unsloth": "Unsloth",
    "unsloth_zoo": "Unsloth",
    "liger_kernel": "Liger",
    "cut_cross_entropy": "Cut Cross-Entropy",
    "xformers": "xFormers",
    "deepspeed": "DeepSpeed",
    "triton": "Triton",
}
SETTINGS = ("use_liger_kernel", "torch_compile", "torch_compile_backend", "activation_offloading", "deepspeed", "fsdp")
INSTEAD = "the memory-ledger contract measures it on a GPU"


def refuse_untraceable(run: PlannedRun) -> None:
    build = run.trainer.build
    nodes = list(ast.walk(ast.parse(locate(build.reference, build.root)[0].read_bytes())))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    for package in imported:
        if name := _OWN_KERNELS.get(package.partition(".")[0]):
            raise BadInput(f"{build.reference} uses {name}, whose GPU kernels cannot be traced; {INSTEAD}")
    asked = [f"training.{key}" for key in SETTINGS if run.trainer.training.get(key)]
    asked += ["base.use_kernels"] * run.model.use_kernels
    asked += ['base.attn_implementation = "flex_attention"'] * (run.model.attn_implementation == "flex_attention")
    if asked:
        raise BadInput(f"{', '.join(asked)} cannot be traced; {INSTEAD}")


@contextmanager
def refusing_failures(run: PlannedRun) -> Iterator[None]:
    if complaint := private_names.complaint():
        raise CannotMeasure(f"memory cannot be traced: {complaint}")
    try:
        yield
    except QloraError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{other_versions()}"
        raise BadInput(f"this base cannot be traced through {run.trainer.build.reference}: {cause}") from error
