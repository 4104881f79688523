"""The verdicts on the machine and its libraries."""

import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.subjects.environment.evidence import Installation, Stack, Trial
from tests.support.verdicts import said

BROKEN = Trial(name="t", error="no kernel")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"capability": (6, 0)}, ""),
        ({"capability": (5, 9)}, "capability"),
        ({"capability": (5, 9), "wants_4bit": False}, ""),
        ({"capability": (7, 5), "wants_int8": True, "oldest_capability": (7, 5)}, ""),
        ({"capability": (7, 4), "wants_int8": True}, "capability"),
        ({"capability": (7, 0), "oldest_capability": (7, 5)}, "capability"),
        ({"matmul": BROKEN}, "bitsandbytes"),
        ({"matmul": BROKEN, "wants_4bit": False}, ""),
        ({"attention": BROKEN}, "attention"),
        *(({"locked": {"torch": [version], "absent": ["1"]}}, "") for version in ("2.1", "2.1+cpu")),
        ({"locked": {"torch": ["2.2"]}}, "lock"),
        ({"capability": None}, "~no_cuda"),
        ({"capability": None, "driver": None}, "~no_cuda"),
        ({"capability": None, "driver": None, "wants_gpu": False, "bf16": False}, ""),
        ({"bf16": False, "missing_names": ["peft:_x"]}, "~no_bf16 ~untried_version"),
        ({"hub_kernels": True, "other_processes": {1: GiB}}, "~hub_kernels ~shared_device"),
    ],
    ids=str,
)
def test_installation(changes, expected):
    def made(kind, **fields):
        return kind(**fields | {key: changes[key] for key in changes.keys() & kind.model_fields})

    trials = dict.fromkeys(("matmul", "attention"), Trial(name="t"))
    stack = made(Stack, device="d", cuda="13", capability=(8, 0), bf16=True, sdpa_backends=[], **trials)
    fields = {"driver": "1", "wants_4bit": True, "wants_int8": False, "wants_gpu": True, "hub_kernels": False}
    fields |= {"variables": {}, "other_processes": {}, "installed": {"torch": "2.1+cpu"}, "lock": None, "locked": {}}
    assert said(checks.can_train(made(Installation, stack=stack, **fields))) == expected
