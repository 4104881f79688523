"""Refuses a run that cannot be traced, and names the reason. Its memory is never guessed."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_qlora.core.errors import BadInput, CannotMeasure, QloraError
from pytest_qlora.core.usercode import names_used
from pytest_qlora.core.versions import other_versions
from pytest_qlora.lab.worker import private_names
from pytest_qlora.subjects.plan.evidence import PlannedRun

_PACKAGES_WITH_KERNELS = {
    "unsloth": "Unsloth",
    "unsloth_zoo": "Unsloth",
    "cut_cross_entropy": "Cut Cross-Entropy",
    "xformers": "xFormers",
    "deepspeed": "DeepSpeed",
    "triton": "Triton",
}
UNTRACEABLE_SETTINGS = ("torch_compile", "torch_compile_backend", "activation_offloading", "deepspeed", "fsdp")
MEASURE_INSTEAD = "measure it on a GPU with the memory-ledger contract"


def refuse_untraceable(run: PlannedRun) -> None:
    """Raise BadInput if the trainer or the recipe uses something whose allocations the tracer cannot see."""
    build = run.trainer.build
    used = names_used(build.reference, build.root)
    for package, name in _PACKAGES_WITH_KERNELS.items():
        if package in used:
            raise BadInput(f"{build.reference} uses {name}, whose GPU kernels cannot be traced; {MEASURE_INSTEAD}")
    asked = [f"training.{key}" for key in UNTRACEABLE_SETTINGS if run.trainer.training.get(key)]
    asked += ["base.use_kernels"] * run.model.use_kernels
    asked += ['base.attn_implementation = "flex_attention"'] * (run.model.attn_implementation == "flex_attention")
    if asked:
        raise BadInput(f"{', '.join(asked)} cannot be traced; {MEASURE_INSTEAD}")


@contextmanager
def explaining_failures(run: PlannedRun) -> Iterator[None]:
    """Report any library error in the block as BadInput. Refuse to start if the libraries lack a name that we use."""
    if complaint := private_names.complaint():
        raise CannotMeasure(f"memory cannot be traced: {complaint}")
    try:
        yield
    except QloraError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}{other_versions()}"
        raise BadInput(f"this base cannot be traced through {run.trainer.build.reference}: {cause}") from error
