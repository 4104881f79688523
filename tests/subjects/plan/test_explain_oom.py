"""The `qlora explain-oom` command, on torch's new and old message formats."""

import io
import sys

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.oom import read_message


def new_message(asked, free, own, allocated, idle, before=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of "
        f"22.03 GiB of which {free} is free. {before}"
        + (f"Including non-PyTorch memory, this process has {own} memory in use. " if own else "")
        + f"Of the allocated memory {allocated} is allocated by PyTorch, and {idle} is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF"
    )


def old_message(asked, allocated, free, rest):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {asked} (GPU 0; 14.76 GiB total capacity; "
        f"{allocated} already allocated; {free} free; {rest})"
    )


FRAGMENTED = new_message("1.16 GiB", "300.00 MiB", "21.73 GiB", "16.00 GiB", "5.40 GiB")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (FRAGMENTED, "fragmentation"),
        (FRAGMENTED.replace("capacity", "capacty"), "fragmentation"),
        (FRAGMENTED.replace(" of ", "\n   \x1b[31mof "), "fragmentation"),
        (new_message("2.32 GiB", "300.00 MiB", "21.73 GiB", "21.00 GiB", "400.00 MiB"), "shortfall"),
        (new_message("20.00 MiB", "3.00 MiB", "22.02 GiB", "21.60 GiB", "120.00 MiB"), "shortfall"),
        (new_message("9.00 GiB", "300.00 MiB", "21.73 GiB", "19.00 GiB", "2.40 GiB"), "shortfall"),
        (new_message("1.16 GiB", "300.00 MiB", "9.00 GiB", "8.50 GiB", "100.00 MiB"), "another-process"),
        (new_message("1 GiB", "30 MiB", None, "21 GiB", "90 MiB", "Process 7 has 22 GiB memory in use. "), "shortfall"),
        (
            new_message(
                "1 GiB", "30 MiB", None, "9 GiB", "90 MiB", "Process 3 has 12.5 GiB in use. Process 7 has 9.5 GiB "
            ),
            "another-process",
        ),
        (new_message("2.32 GiB", "9 GiB", "3.72 GiB", "2.80 GiB", "255.95 MiB", "4.00 GiB allowed; "), "shortfall"),
        (old_message("512.00 MiB", "10.00 GiB", "0 bytes", "13.90 GiB reserved in total by PyTorch"), "fragmentation"),
        (old_message("512.00 MiB", "13.60 GiB", "120.00 MiB", "13.70 GiB reserved in total by PyTorch"), "shortfall"),
        (
            old_message("512.00 MiB", "3.60 GiB", "120.00 MiB", "3.70 GiB reserved in total by PyTorch"),
            "another-process",
        ),
        (old_message("512.00 MiB", "11.00 GiB", "120.00 MiB", "2.80 GiB cached"), "fragmentation"),
        ("CUDA out of memory. Tried to allocate 112.00 MiB. GPU ", "unknown"),
    ],
)
def test_cause(message, cause):
    assert read_message(message).cause == cause


def test_the_last_message_of_a_log_is_read():
    assert (
        read_message(f"{FRAGMENTED}\nretrying\n{old_message('64.00 MiB', '1 GiB', '0 bytes', '')}").requested_bytes
        == 64 * MiB
    )


@pytest.mark.parametrize(("text", "why"), [("hello", "not a CUDA"), ("CUDA error: out of memory", "another process")])
def test_messages_without_figures(text, why):
    with pytest.raises(BadInput, match=why):
        read_message(text)


def test_reads_standard_input_or_a_file(qlora, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FRAGMENTED.encode())))
    assert qlora("explain-oom") == 0
    assert qlora.out.startswith("fragmentation: torch asked for 1.16 GiB with 300.0 MiB free")
    (qlora.folder / "train.log").write_bytes(b"\xff step 3\n" + FRAGMENTED.encode())
    assert qlora.json("explain-oom", "train.log")["cause"] == "fragmentation"


def test_names_the_tensor_of_that_size(qlora):
    recipe = f"base.model = '{qlora.base}'\nlora.r = 8\ntrainer.build = 'training/classic.py:build_trainer'\n"
    (qlora.folder / "qlora.toml").write_text(recipe + "training.per_device_train_batch_size = 19\n")
    assert qlora("explain-oom", FRAGMENTED.replace("1.16 GiB", "1.19 GiB")) == 0
    assert "the logits (19 x 1024 x 16384, float32), first made in forward" in qlora.out
    assert qlora.json("explain-oom", FRAGMENTED)["tensors"] == []
