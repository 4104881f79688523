"""The quantized-base, activation-shapes and paging contracts, and the ledger, on real models with real faults."""

import pytest

from pytest_qlora import GiB, checks, faults
from pytest_qlora.core.defaults import total_steps
from pytest_qlora.subjects.memory import measure
from pytest_qlora.subjects.memory.evidence import InventoryJob, Paging, Timing
from pytest_qlora.subjects.memory.measure import memory_ledger
from tests.support import tiny
from tests.support.shapes import save_random_model
from tests.support.verdicts import violated_and_warned

CONTRACTS = ("quantized-base", "activation-shapes", "paging", "environment")


def judge_base(project, **limits):
    base = measure.inventory(project.lab())
    return base, checks.explains_its_bytes(base, within=0.01, quantized_share=0.8, **limits)


def before_the_trainer_is_built(project, code):
    project.edit("training/sft.py", "    return SFT", f"    {code}\n    return SFT")


def test_the_contracts_hold_and_paging_says_why_it_does_not_apply(project):
    project.use(*CONTRACTS, "task-gain", "regression")
    outcome = project.gate()
    assert outcome.decision == "PROMOTE", outcome.reasons
    assert outcome.statuses("paging") == ["not_applicable"]
    assert "not a paged one" in outcome.text


def test_paging_is_skipped_when_the_targets_gpu_is_missing(project):
    project.use("paging")
    project.recipe["training"]["optim"] = "paged_adamw_8bit"
    assert project.run().statuses("paging") == ["not_applicable"]
    project.recipe["target"] = {"gpu": "L4"}
    assert project.run().statuses("paging") == ["skipped"]


@pytest.mark.parametrize(("nested", "bits"), [(False, 4.5), (True, 4.127)])
def test_the_cost_of_nf4(project, nested, bits):
    sizes = {"hidden_size": 128, "num_key_value_heads": 4, "tie_word_embeddings": True}
    project.recipe["base"]["model"] = str(save_random_model("llama", project.root / "base", **sizes))
    project.recipe["quantization"]["bnb_4bit_use_double_quant"] = nested
    base, verdict = judge_base(project)
    assert verdict
    assert base.bits_per_quantized_parameter == pytest.approx(bits, abs=5e-4)
    assert [held.name for held in base.holdings if held.role == "embedding"] == ["model.embed_tokens.weight"]


def measured_as_walked(base):
    """Replace the measured bytes by the sum of the listed tensors, as if nothing had been measured."""
    return base.model_copy(update={"measured_bytes": sum(held.size_bytes for held in base.holdings)})


def test_unregistered_weights_are_caught_only_by_measuring(project, gut):
    project.use("quantized-base")
    assert project.run().statuses("quantized-base", "UnregisteredWeights") == ["caught"]
    gut(InventoryJob, measured_as_walked)
    outcome = project.run()
    assert outcome.statuses("quantized-base") == ["held"]
    assert outcome.statuses("quantized-base", "UnregisteredWeights") == ["escaped"]


@pytest.mark.parametrize(
    ("architecture", "sizes", "quantization"),
    [
        ("llama", {"vocab_size": 32_000, "tie_word_embeddings": True}, {"load_in_4bit": True}),
        pytest.param("qwen3_moe", {}, {"load_in_8bit": True}, marks=pytest.mark.slow),
        pytest.param("gpt2", {}, None, marks=pytest.mark.slow),
    ],
)
def test_unregistered_weights_are_in_proportion_to_the_base(project, architecture, sizes, quantization):
    base = save_random_model(architecture, project.root / "base", **sizes)
    project.recipe = {"base": {"model": str(base)}} | ({"quantization": quantization} if quantization else {})
    lab = project.lab()
    healthy, planted = measure.inventory(lab), measure.inventory(lab, faults.UnregisteredWeights())
    assert planted.holdings == healthy.holdings
    assert planted.measured_bytes / healthy.measured_bytes == pytest.approx(9 / 8, abs=0.01)


def test_the_workspace_is_the_largest_layer_dequantized(project):
    dequantized = 64 * 128 * 4
    assert dequantized <= judge_base(project)[0].workspace_bytes < 2 * dequantized


def test_the_librarys_own_tables_are_explained_too(project):
    project.recipe["quantization"]["bnb_4bit_use_double_quant"] = True
    assert judge_base(project)[1]


def test_experts_left_in_full_precision_are_named(project):
    project.recipe["base"]["model"] = str(save_random_model("qwen3_moe", project.root / "base"))
    project.recipe["lora"]["target_modules"] = ["q_proj"]
    _, verdict = judge_base(project)
    assert violated_and_warned(verdict)[0] == ["base.left_unquantized"]
    assert "experts.gate_up_proj" in verdict.headline


def test_a_skip_list_that_drops_the_head_and_the_fp4_default_are_named(project):
    project.recipe["quantization"] = {
        "load_in_4bit": True,
        "llm_int8_skip_modules": ["model.layers.0.self_attn.k_proj"],
    }
    assert violated_and_warned(judge_base(project)[1]) == (["base.head_quantized"], ["base.fp4"])


def test_the_classic_trainers_upcast_is_exposed(project):
    project.recipe["base"]["dtype"] = "bfloat16"
    assert judge_base(project)[0].upcast_bytes == 0
    project.recipe["trainer"]["build"] = "training/classic.py:build_trainer"
    base, verdict = judge_base(project)
    assert base.upcast_bytes == sum(held.size_bytes for held in base.holdings if held.kind == "unquantized")
    assert violated_and_warned(verdict) == ([], ["base.fp32_upcast"])
    assert violated_and_warned(judge_base(project, upcast_at_most=0)[1]) == (["base.fp32_upcast"], [])


def test_weights_repacked_for_a_cpu_kernel_are_named(project):
    weight = "setup.model.model.layers[0].mlp.up_proj.weight"
    repack = "__import__('bitsandbytes').functional._convert_weight_packed_for_cpu"
    before_the_trainer_is_built(project, f"{weight}.data, _ = {repack}({weight}.data, {weight}.quant_state)")
    assert violated_and_warned(judge_base(project)[1])[0] == ["base.repacked"]


def test_a_late_long_batch_is_found_up_front(project):
    long = {"prompt": "copy " + "w1 " * 150, "completion": "w1"}
    project.write_rows("train.jsonl", [*tiny.rows("sort", 0, 199), long])
    project.recipe["training"] |= {
        "max_length": 256,
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": True,
    }
    shapes = measure.activation_shapes(project.lab())
    assert (shapes.worst_batch_index, shapes.worst_batch.length, shapes.padding_tokens) == (49, 156, 3 * 148)
    assert shapes.checkpoints == ["model.layers.0", "model.layers.1"]
    assert shapes.checkpoint_bytes_per_token == 2 * 64 * 4
    cost = {cost.name: cost.activation_bytes for cost in shapes.costs}
    assert cost["typical batch"] < cost["micro-batch 1"] < cost["micro-batch 2"] < cost["micro-batch 4"]
    assert violated_and_warned(checks.wastes_little(shapes, padding_at_most=0.5, truncated_at_most=0)) == (
        [],
        ["shapes.late_long_batch"],
    )
    failure = str(checks.wastes_little(shapes, padding_at_most=0.1, truncated_at_most=0))
    assert "packing would free" in failure
    assert "halving the rank would free" in failure


@pytest.mark.thorough
def test_rows_that_are_cut_and_padding_for_the_kernels_are_named(project):
    long = [row | {"completion": "w1 " * 20} for row in tiny.rows("sort", 0, 8)]
    project.write_rows("train.jsonl", long + tiny.rows("copy", 0, 24))
    before_the_trainer_is_built(project, 'setup.training["pad_to_multiple_of"] = 64')
    verdict = checks.wastes_little(measure.activation_shapes(project.lab()), padding_at_most=1, truncated_at_most=0.05)
    assert violated_and_warned(verdict) == (["shapes.truncated"], ["shapes.alignment"])


@pytest.mark.thorough
def test_an_evaluation_that_keeps_logits_is_named(project):
    project.recipe["base"]["model"] = str(save_random_model("llama", project.root / "base", vocab_size=32_000))
    project.recipe["trainer"]["build"] = "training/classic.py:build_trainer"
    project.write_rows("validation.jsonl", tiny.rows("sort", 200, 376))
    project.recipe["data"]["validation"] = "validation.jsonl"
    plain = memory_ledger(project.lab())
    project.edit("training/classic.py", "args=args,", "args=args, compute_metrics=lambda prediction: {},")
    with_metrics = memory_ledger(project.lab())
    assert max(p.allocated_bytes for p in with_metrics.peaks if p.phase == "evaluation") > 376 * 8 * 32_000 * 4
    reserve = plain.capacity_bytes - (plain.needed_bytes + with_metrics.needed_bytes) // 2
    assert checks.leaves_reserve(plain, reserve=reserve)
    assert violated_and_warned(checks.leaves_reserve(with_metrics, reserve=reserve))[0] == [
        "reserve.overage",
        "reserve.eval_logits",
    ]


@pytest.mark.slow
def test_a_save_that_gathers_too_much_is_named(project):
    project.recipe["target"] = {"capacity": "1.5 GiB"}
    gather = "lambda self, *_, **__: __import__('torch').ones(500_000_000)"
    before_the_trainer_is_built(project, f"SFTTrainer.save_model = {gather}")
    verdict = checks.leaves_reserve(memory_ledger(project.lab()), reserve=0)
    assert violated_and_warned(verdict)[0] == ["reserve.overage"]
    assert "save needs" in verdict.headline


def test_the_ledger_covers_the_merge_where_the_gate_merges(project):
    assert memory_ledger(project.lab()).peaks[-1].phase == "save"
    project.recipe["gate"]["require"].append("merge")
    merging = memory_ledger(project.lab()).peaks[-1]
    assert merging.phase == "merge"
    assert merging.host_bytes > merging.allocated_bytes > 2 * 3 * 64 * 128 * 4  # More than the dequantized MLPs.


def test_fragmentation_is_named_from_recorded_counters(project):
    trace = memory_ledger(project.lab())
    counters = {"allocated_bytes": 7916 * 2**20, "reserved_bytes": 8834 * 2**20}  # A 7B run on rows of varied length.
    fragmented = trace.model_copy(update={"peaks": [peak.model_copy(update=counters) for peak in trace.peaks]})
    assert violated_and_warned(checks.leaves_reserve(trace, reserve=0))[1] == []
    assert violated_and_warned(checks.leaves_reserve(fragmented, reserve=0))[1] == ["reserve.fragmentation"]


@pytest.mark.parametrize(
    ("seconds", "options", "expected"),
    [
        ([1.25] * 100, {}, ([], ["paging.unneeded"])),
        ([1.0] * 90 + [1.26] * 10, {}, (["paging.too_slow"], ["paging.unneeded"])),
        ([1.0] * 100, {"must_be_needed": True}, (["paging.unneeded"], [])),
        ([1.0] * 99, {}, (["paging.untimed"], [])),
        ([1.0] * 100 + [float("nan")], {}, (["paging.untimed"], [])),
    ],
)
def test_the_paging_budget(seconds, options, expected):
    paged, twin = Timing(optimizer="paged", step_seconds=seconds), Timing(optimizer="twin", step_seconds=[1.0] * 100)
    evidence = Paging(paged=paged, twin=twin, paged_device_bytes=GiB, twin_device_bytes=GiB, twin_fits=True)
    assert violated_and_warned(checks.pages_within_budget(evidence, p95_slower_by=0.25, **options)) == expected


def test_the_steps_of_a_whole_run():
    training = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "num_train_epochs": 3}
    assert total_steps(training, 11_216) == 2103
