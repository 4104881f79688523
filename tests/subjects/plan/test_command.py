"""The `qlora plan` command."""

import json

import pytest

from pytest_qlora.core.cards import CARDS
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.memory.measure import memory_ledger
from tests.subjects.plan import reference
from tests.subjects.plan.conftest import SMALL

BATCH = "training.per_device_train_batch_size"


def settings_of(change):
    return [f"{key}={json.dumps(value)}" for key, value in change["settings"].items()]


def test_a_model_alone_is_planned_on_defaults(qlora):
    assert qlora("plan", qlora.base, "--no-alternatives") == 0
    assert qlora.out.startswith("fits: needs ")
    assert "in backward at 1 x 2048 tokens" in qlora.out
    assert "No card was named" in qlora.out
    plan = qlora.plan()
    assert sum(plan["tenant_bytes"].values()) == plan["needed_bytes"] > plan["peak_reserved_bytes"]
    assert plan["tenant_bytes"]["adapters"] == plan["tenant_bytes"]["gradients"] == 2 * plan["trainable_parameters"]
    assert all(size > 0 for size in plan["tenant_bytes"].values())
    assert [phase["phase"] for phase in plan["phases"]][::3] == ["load", "backward", "save"]


@pytest.mark.slow
def test_verdicts_and_exit_status(qlora):
    roomy = qlora.plan()
    least = roomy["needed_bytes"] - roomy["tenant_bytes"]["fragmentation"]
    assert (qlora.plan(f"target.capacity={roomy['needed_bytes']} B")["verdict"], qlora.code) == ("tight", 0)
    assert (qlora.plan(f"target.capacity={least - 20 * MiB} B")["verdict"], qlora.code) == ("oom", 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "there is no qlora.toml here"),
        (["./nowhere/at/all"], "is missing"),
        (["base", "--gpu", "L5"], 'unknown card "L5"'),
        (["base", "--lengths", "12,x"], '"x" is not a token count'),
        (["base", "--lengths", "12", "--html"], "cannot be used with --lengths"),
        (["base", "--output", "base"], "cannot write the page"),
        (["base", "--set", "rank"], "TABLE.KEY=VALUE"),
        (["base", "--set", "lora.lora_aplha=2"], 'did you mean "lora_alpha"'),
        (["base", "--set", "training.torch_compile=true"], "training.torch_compile cannot be traced"),
        (["base", "--set", "training.beta=0.2"], "training.beta: unknown key"),
        (["base", "--trainer", "dpo", "--set", "training.packing=true"], "training.packing: unknown key"),
        (["base", "--set", "trainer.build=fast.py:build"], "uses Unsloth"),
    ],
)
def test_bad_input_is_named(qlora, arguments, cause):
    (qlora.folder / "fast.py").write_text("def build(setup):\n    from unsloth import FastLanguageModel\n")
    assert cause in qlora.json("plan", *arguments)["error"]
    assert qlora.code == 2


@pytest.mark.slow
def test_a_base_that_comes_quantized(qlora):
    expected = qlora.plan()["peak_allocated_bytes"]
    stored = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    reference.write_base(qlora.folder, SMALL | {"quantization_config": stored | {"quant_method": "bitsandbytes"}})
    assert qlora.plan("quantization=")["peak_allocated_bytes"] == pytest.approx(expected, rel=0.001)
    reference.write_base(qlora.folder, SMALL | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    assert "quantized with gptq cannot be traced" in qlora.plan()["error"]


@pytest.mark.slow
def test_an_untraceable_setting_in_the_trainers_code_is_refused(qlora, project):
    project.edit("training/sft.py", "SFTConfig(**setup.training)", "SFTConfig(**setup.training, torch_compile=True)")
    assert "the trainer sets torch_compile" in qlora.plan("trainer.build=training/sft.py:build_trainer")["error"]


@pytest.mark.slow
def test_only_hopper_pads_to_128_and_a_t4_gets_float16(qlora):
    plans = {gpu: qlora.plan(options=["--lengths", "130", "--gpu", gpu]) for gpu in ("H100", "T4")}
    assert [plan["phases"][2]["shape"]["length"] for plan in plans.values()] == [256, 130]
    assert "float16" in plans["T4"]["notes"][0]


@pytest.mark.slow
def test_paged_state_is_outside_the_allocator_but_on_the_card(qlora):
    plain, paged = (qlora.plan(f"training.optim={name}", "lora.r=256") for name in ("adamw_8bit", "paged_adamw_8bit"))
    assert paged["peak_allocated_bytes"] < plain["peak_allocated_bytes"]
    assert paged["needed_bytes"] - paged["peak_reserved_bytes"] == (767 + 128) * MiB


@pytest.mark.slow
def test_flash_attention_holds_no_scores(qlora):
    flash, eager = (
        qlora.plan(f"base.attn_implementation={name}", f"{BATCH}=2")["tenant_bytes"]["activations"]
        for name in ("flash_attention_2", "eager")
    )
    assert flash < 2 * 32 * 2048**2 * 4 < eager


@pytest.mark.slow
def test_changes_come_least_harmful_first_and_hold_when_traced_in_full(qlora):
    reference.write_base(qlora.folder, SMALL | {"num_hidden_layers": 6})
    given = [f"{BATCH}=2", "training.activation_checkpointing=false", "quantization=", "target.capacity=5 GiB"]
    plan = qlora.plan(*given, options=["--alternatives"])
    assert plan["verdict"] == "oom"
    assert len(plan["cards"]) == len(CARDS)
    changes = plan["alternatives"]["changes"]
    order = ["checkpointing", "a smaller micro-batch", "a 4-bit base", "shorter rows", "fewer targets"]
    assert [change["what"] for change in changes][:5] == order
    assert changes[1]["settings"]["training.gradient_accumulation_steps"] == 16
    traced = qlora.plan(*given, *settings_of(changes[0]))
    assert changes[0]["needed_bytes"] == pytest.approx(traced["needed_bytes"], rel=0.05)


@pytest.mark.slow
def test_the_largest_batch_and_length_do_fit(qlora):
    limits = qlora.plan("target.capacity=3 GiB", options=["--alternatives"])["alternatives"]
    for name in ("largest_batch", "longest_rows"):
        assert qlora.plan("target.capacity=3 GiB", *settings_of(limits[name]))["verdict"] == "fits"
    assert (
        qlora.plan("target.capacity=3 GiB", f"{BATCH}={limits['largest_batch']['settings'][BATCH] + 2}")["verdict"]
        != "fits"
    )


@pytest.mark.slow
def test_data_is_traced_beside_the_worst_shape(qlora, project):
    project.recipe["training"]["max_length"] = 1024
    project.save()
    plan = qlora.json("plan", "--gpu", "L4")
    assert plan["data"]["shape"]["length"] < 32
    assert plan["data"]["allocated_bytes"] < plan["peak_allocated_bytes"]


def test_the_default_output_is_the_answer_the_table_and_one_step(qlora):
    given = ["plan", qlora.base, "--gpu", "RTX 4060 Ti", "--set", f"{BATCH}=64", "--set", "training.max_length=4096"]
    assert qlora(*given) == 1
    assert "on 4060 Ti-8GB" in qlora.out
    assert 'the other is "4060 Ti-16GB"' in qlora.out
    assert "is an estimate" in qlora.out
    step = qlora.out.partition("The best next step:\n")[2].splitlines()
    assert step[0].split()[0] == "fits"
    assert step[0].endswith("a smaller micro-batch")
    assert len(step) == 5
    assert not any(word in qlora.out for word in ("ZeRO-1", "KV cache", "A6000", "shorter rows"))
    qlora(*given, "--no-alternatives", "--estimates", "--lengths", "64")
    assert all(word in qlora.out for word in ("ZeRO-1", "KV cache"))


def test_cards_are_listed_without_a_model(qlora):
    assert qlora("plan", "--cards") == 0
    assert len(qlora.out.strip().splitlines()) == len(CARDS) + 1


def test_a_model_that_one_card_cannot_hold_gets_estimates_for_sharing_it(qlora):
    reference.write_base(qlora.folder, SMALL | {"num_hidden_layers": 8, "intermediate_size": 65536})
    given = ["plan", qlora.base, "--gpu", "2x3GB", "--lengths", "64"]
    plan = qlora.json(*given)
    assert (plan["verdict"], plan["target"]["count"]) == ("oom", 2)
    weights = plan["tenant_bytes"]["weights"]
    for way in ("layer_split", "fsdp"):
        assert weights / 2 < plan["estimates"][f"{way}_bytes_per_gpu"] < plan["needed_bytes"]
    qlora(*given)
    assert "on each of 2x3GB" in qlora.out
    assert "estimates by arithmetic" in qlora.out


OWN_DPO = """
import trl
from datasets import Dataset

def build(setup):
    pairs = Dataset.from_list([{"prompt": "Hello?", "chosen": "Yes.", "rejected": "No."}])
    arguments = trl.DPOConfig(**setup.training)
    return trl.DPOTrainer(
        setup.model, args=arguments, train_dataset=pairs, eval_dataset=pairs, processing_class=setup.tokenizer,
        peft_config=setup.lora,
    )
"""


def test_a_dpo_trainer_with_its_own_pairs_is_planned_at_the_worst_shape(qlora):
    (qlora.folder / "mine.py").write_text(OWN_DPO)
    own = qlora.plan("trainer.build=mine.py:build", "training.beta=0.3")
    assert own["phases"][2]["shape"] == {"rows": 2, "length": 2048}
    assert own["peak_allocated_bytes"] == qlora.plan(options=["--trainer", "dpo"])["peak_allocated_bytes"]


@pytest.mark.slow
def test_liger_saves_the_memory_of_the_classic_trainers_logits(qlora):
    given = [f"{BATCH}=8", "training.use_liger_kernel=true"]
    liger = qlora.plan(*given, options=["--trainer", "classic"])["peak_allocated_bytes"]
    plain = qlora.plan(given[0], options=["--trainer", "classic"])["peak_allocated_bytes"]
    assert plain - liger > 8 * 2048 * SMALL["vocab_size"] * 2


@pytest.mark.thorough
def test_the_ledger_measures_a_dpo_trainer_which_cannot_train_on_the_recipes_rows(project):
    project.recipe["trainer"]["build"] = "training/dpo.py:build_trainer"
    project.recipe["training"] |= {"beta": 0.2, "per_device_train_batch_size": 2}
    lab = project.lab()
    backward = [peak for peak in memory_ledger(lab).peaks if (peak.phase, peak.step) == ("backward", "worst")]
    assert [(peak.shape.rows, peak.shape.length) for peak in backward] == [(4, 16)]
    with pytest.raises(BadInput, match="needs preference pairs"):
        project.candidate()
