"""Predictions against rows measured on an H200 and an H100. A library upgrade that breaks the prediction fails here."""

import pytest

from pytest_qlora.core.units import MiB
from tests.subjects.plan import reference

ROWS, H100_ROWS = reference.own_rows(), reference.own_rows("h100")


def row(index, name, *, slow=True):
    return pytest.param(ROWS[index], id=f"{ROWS[index]['model']}-{name}", marks=[pytest.mark.slow] * slow)


def on_the_h100(model, trainer, name, *, slow=True):
    def has(row):
        liger = row["recipe"]["training"].get("use_liger_kernel", False)
        return (row["model"], row["trainer"], liger, "processes" in row) == (
            model, trainer, "liger" in name, "ddp" in name,
        )  # fmt: skip

    return pytest.param(next(filter(has, H100_ROWS)), id=f"{model}-{name}", marks=[pytest.mark.slow] * slow)


def predicted(qlora, row, *options):
    recipe = reference.write_recipe(qlora.folder, row)
    return qlora.json("plan", "--recipe", recipe, "--lengths", reference.lengths_of(row), *options)


@pytest.mark.parametrize(
    "row",
    [
        row(31, "experts", slow=False),
        row(43, "sliding-window"),
        row(11, "16-bit"),
        row(39, "dora"),
        row(36, "modules-to-save-8-bit-adam"),
        row(37, "classic-eager-fp16"),
        row(38, "packing"),
        row(34, "no-checkpointing"),
        row(27, "int8"),
        row(47, "liger-experts"),
        on_the_h100("tinyllama-1.1b", "classic", "liger-fused-loss", slow=False),
        on_the_h100("qwen2.5-0.5b", "dpo", "dpo", slow=False),
        on_the_h100("qwen2.5-0.5b", "sft", "ddp", slow=False),
        on_the_h100("gemma-3-1b", "sft", "liger"),
        on_the_h100("tinyllama-1.1b", "dpo", "precomputed-reference"),
        on_the_h100("tinyllama-1.1b", "classic", "ddp-rebuilt-buckets"),
        on_the_h100("qwen3.5-2b", "sft", "hybrid"),
        on_the_h100("gpt-oss-20b", "sft", "experts"),
        on_the_h100("gemma-4", "sft", "multimodal"),
    ],
)
def test_peak(qlora, row):
    plan = predicted(qlora, row)
    assert plan["peak_allocated_bytes"] == pytest.approx(reference.measured_peak(row, "allocated"), rel=0.005)
    assert plan["peak_reserved_bytes"] == pytest.approx(reference.measured_peak(row, "reserved"), rel=0.015)
    assert plan["trainable_parameters"] == row["measured"]["trainable"]
    if outside := row["measured"].get("outside"):
        assert plan["tenant_bytes"]["context"] == pytest.approx(outside, rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "gpu"), [(20, "A100"), (28, "T4")])
def test_attention_kernels_of_older_cards(qlora, index, gpu):
    """These runs limited an H200 to an older card's attention kernels, but kept its two larger cuBLAS workspaces."""
    workspaces = 2 * (32 - 8.125) * MiB
    allocated = predicted(qlora, ROWS[index], "--gpu", gpu)["peak_allocated_bytes"]
    assert allocated + workspaces == pytest.approx(reference.measured_peak(ROWS[index], "allocated"), rel=0.005)


@pytest.mark.slow
def test_a_capped_run_that_died_is_oom(qlora):
    assert ROWS[18]["measured"]["outcome"] == "out of memory"
    assert (predicted(qlora, ROWS[18])["verdict"], qlora.code) == ("oom", 1)


@pytest.mark.parametrize(
    ("targets", "trainable"),
    [
        ('["q_proj", "v_proj"]', 5_046_272),
        ('["q_proj", "k_proj", "v_proj", "o_proj"]', 10_092_544),
        ("all-linear", 40_370_176),
    ],
)
@pytest.mark.slow
def test_trainable_parameters_of_qwen_7b(qlora, targets, trainable):
    reference.write_base(qlora.folder, reference.QWEN_7B)
    plan = qlora.plan(f"lora.target_modules={targets}", options=["--lengths", "64,64"])
    assert plan["trainable_parameters"] == trainable
    assert plan["estimates"]["cache_bytes_per_token"] == 57_344
