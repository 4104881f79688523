"""The check on the machine and its libraries."""

from collections.abc import Iterator

from pytest_qlora.core.checking import check
from pytest_qlora.core.text import count
from pytest_qlora.core.units import format_size
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.core.versions import untried
from pytest_qlora.subjects.environment.evidence import Installation

__all__ = ["can_train"]

# The lowest compute capabilities, from https://huggingface.co/docs/bitsandbytes/v0.50.0/installation
_NEEDED_FOR_4BIT, _NEEDED_FOR_INT8 = (6, 0), (7, 5)


@check
def can_train(environment: Installation) -> Verdict:
    """Check that the device and libraries can run what the recipe asks for, and match the lock file's versions."""
    stack = environment.stack
    versions = count(len(environment.locked), "version")
    locked = f"; {versions} checked against {environment.lock}" if environment.lock else ""
    return Verdict(
        f"{stack.device}: a 4-bit matmul {'fails' if stack.matmul.error else 'works'}{locked}",
        violations=[Violation(code=f"environment.{code}", message=text) for code, text in _problems(environment)],
        warnings=[Violation(code=f"environment.{code}", message=text) for code, text in _warnings(environment)],
        details=list(_facts(environment)),
        unverified=[] if environment.lock else ["library versions: the recipe has no [environment] lock"],
    )


def _problems(environment: Installation) -> Iterator[tuple[str, str]]:
    stack = environment.stack
    for wanted, least, what, fix in (
        (environment.wants_4bit, _NEEDED_FOR_4BIT, "4-bit weights", "use a newer card"),
        (environment.wants_int8, _NEEDED_FOR_INT8, "8-bit weights", "use load_in_4bit"),
    ):
        if wanted and stack.capability and stack.capability < least:
            yield (
                "capability",
                f"{what} need compute capability {_dotted(least)}, not {_dotted(stack.capability)}; {fix}",
            )
    if stack.capability and stack.oldest_capability and stack.capability < stack.oldest_capability:
        lacks = f"this torch, for CUDA {stack.cuda}, has no kernels for compute capability {_dotted(stack.capability)}"
        yield "capability", f"{lacks}; install its build for CUDA 12.6, or use a newer card"
    if stack.matmul.error and (environment.wants_4bit or environment.wants_int8):
        fix = "run `pip install -U bitsandbytes`, and see `python -m bitsandbytes`"
        yield "bitsandbytes", f"a 4-bit matmul fails ({stack.matmul.error}); {fix}"
    if stack.attention.error:
        fix = 'install it, or set [base] attn_implementation = "sdpa"'
        yield "attention", f"{stack.attention.name} does not run ({stack.attention.error}); {fix}"
    for name, allowed in environment.locked.items():
        have = environment.installed.get(name)
        if have and not {have, have.partition("+")[0]} & set(allowed):
            fix = f"run `pip install {name}=={allowed[0]}`, or update the lock"
            yield "lock", f"{name} is {have} and {environment.lock} names {allowed[0]}; {fix}"


def _warnings(environment: Installation) -> Iterator[tuple[str, str]]:
    stack = environment.stack
    if stack.capability is None and environment.driver:
        cause = f"this torch is built for CUDA {stack.cuda}" if stack.cuda else "this torch is a CPU build"
        fix = f"install a torch for driver {environment.driver}, and check CUDA_VISIBLE_DEVICES"
        yield "no_cuda", f"the card is unused: {cause}; {fix}"
    elif stack.capability is None and environment.wants_gpu:
        yield "no_cuda", "the target is a GPU and this machine has none; run the gate where there is one"
    if stack.capability and not stack.bf16:
        yield "no_bf16", "this card has no bfloat16, so float16 is used; watch for a loss that overflows"
    if stack.missing_names:
        yield "untried_version", untried(stack.missing_names)
    if environment.hub_kernels:
        fix = "unset [base] use_kernels to make runs repeatable"
        yield "hub_kernels", f"kernels are downloaded from the Hub at an unpinned version; {fix}"
    if others := environment.other_processes:
        held = f"{count(len(others), 'other job')} on the card, with {format_size(sum(others.values()))}"
        yield "shared_device", f"{held}; stop them before training (see nvidia-smi)"


def _facts(environment: Installation) -> Iterator[str]:
    stack = environment.stack
    if stack.capability:
        bf16 = "bf16" if stack.bf16 else "no bf16"
        yield f"driver {environment.driver}, CUDA {stack.cuda}, compute capability {_dotted(stack.capability)}, {bf16}"
    yield f"attention: {stack.attention.name}; SDPA back ends that run: {', '.join(stack.sdpa_backends)}"
    yield "settings: " + ", ".join(f"{name}={value}" for name, value in environment.variables.items())
    yield "installed: " + ", ".join(f"{name} {version}" for name, version in environment.installed.items())


def _dotted(capability: tuple[int, int]) -> str:
    return f"{capability[0]}.{capability[1]}"
