"""Defects planted in a real trainer are each reported with the right code."""

import json

import pytest

from tests.support import tiny
from tests.support.verdicts import codes, warned

slow, thorough = pytest.mark.slow, pytest.mark.thorough
FORGETS_THE_SCHEDULE = """
load = trainer._load_optimizer_and_scheduler
def all_but_the_schedule(checkpoint):
    load(checkpoint)
    trainer.lr_scheduler.last_epoch = 0
trainer._load_optimizer_and_scheduler = all_but_the_schedule
"""


@slow
def test_reentrant_checkpointing_leaves_lora_layers_without_gradients(bench):
    bench.recipe["lora"]["modules_to_save"] = ["lm_head"]
    bench.recipe["training"] |= {"activation_checkpointing": True}
    bench.trainer(
        before='setup.training["activation_checkpointing_kwargs"] = {"use_reentrant": True}',
        after="""
        class Unhook(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                trainer.model.get_input_embeddings()._forward_hooks.clear()
        trainer.add_callback(Unhook())
        """,
    )
    verdict = bench.health()
    assert codes(verdict) == {"health.no_gradient"}
    assert "14 of 14 LoRA modules" in verdict.headline


@slow
def test_a_nan_that_the_trainer_logs_as_zero(bench):
    bench.recipe["training"] |= {"max_steps": 6, "logging_steps": 1}
    bench.trainer(
        after="""
        poison = lambda _, __, out: out * float("nan") if trainer.state.global_step else out
        trainer.model.get_input_embeddings().register_forward_hook(poison)
        """
    )
    assert bench.health().headline.startswith("health.not_finite: the loss is nan at step 2")

    adapter = bench.project.copy_of_the_candidate("theirs")
    assert json.loads((adapter / "trainer_state.json").read_text())["log_history"][1]["loss"] == 0.0
    bench.recipe["adapter"] = {"path": "theirs"}
    assert bench.health().headline.startswith("health.not_finite: the loss at step 2 is 0.0")


@slow
def test_the_log_of_a_healthy_adapter_from_elsewhere(project):
    project.copy_of_the_candidate("theirs")
    project.recipe = {key: project.recipe[key] for key in ("base", "cohorts")} | {"adapter": {"path": "theirs"}}
    project.use("training-health")
    outcome = project.run()
    statuses = [outcome.statuses("training-health", control) for control in (None, "NanLoss", "DeadModule")]
    assert statuses == [["held"], ["caught"], ["not_applicable"]], outcome.text

    project.write("theirs/trainer_state.json", json.dumps({"log_history": [{"step": 60, "train_loss": 0.4}]}))
    assert project.run().statuses("training-health") == ["not_applicable"]


def test_a_custom_loss_that_ignores_the_item_count(bench):
    bench.trainer(after="trainer.compute_loss = lambda model, inputs, **_: model(**inputs).loss")
    assert codes(bench.health()) == {"health.accumulation_scale"}


@thorough
@pytest.mark.parametrize(
    ("training", "code"),
    [
        ({"learning_rate": 1e-10}, "health.loss_stuck"),
        # So high that the model ends up guessing uniformly. At 5, the final loss depends on the processor.
        ({"learning_rate": 1000.0}, "health.loss_rising"),
        ({"max_grad_norm": 1e-4}, "health.always_clipped"),
    ],
)
def test_settings_that_cannot_learn(bench, training, code):
    bench.recipe["training"] |= training
    assert codes(bench.health()) == {code}


@thorough
def test_rows_that_the_base_knows_already(bench):
    bench.trainer(
        before="""
        only_the_end = lambda row: {"labels": [-100] * (len(row["labels"]) - 1) + row["labels"][-1:]}
        setup = dataclasses.replace(setup, train_dataset=setup.train_dataset.map(only_the_end))
        """
    )
    assert "health.loss_too_low" in codes(bench.health())


@thorough
def test_a_trainer_that_masks_every_label_has_no_signal(bench):
    bench.trainer(
        after="""
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: {**(batch := collate(rows)), "labels": batch["labels"] * 0 - 100}
        """,
        on="sft",
    )
    assert "health.no_signal" in codes(bench.health())


@thorough
def test_training_that_harms_the_validation_rows(bench):
    bench.project.write_rows("train.jsonl", [row | {"completion": "low"} for row in tiny.rows("copy", 0, 200)])
    bench.project.write_rows("validation.jsonl", tiny.rows("copy", 500, 32))
    bench.recipe["data"]["validation"] = "validation.jsonl"
    bench.recipe["probe"]["steps"] = 12
    assert codes(bench.health()) == {"health.validation_rising"}


@thorough
def test_a_tower_and_an_expert_that_text_never_reaches_only_warn(bench):
    bench.trainer(
        before="""
        unused = lambda: torch.nn.ModuleList([torch.nn.ModuleDict({"up_proj": torch.nn.Linear(8, 8)})])
        setup.model.model.vision_tower, setup.model.model.layers[0].mlp.experts = unused(), unused()
        """
    )
    bench.recipe["lora"]["target_modules"] = ["up_proj"]
    verdict = bench.health()
    assert verdict, str(verdict)
    assert warned(verdict) >= {"health.idle_tower", "health.idle_experts"}


@slow
def test_steps_that_slow_down(bench):
    bench.recipe["probe"]["steps"] = 8
    bench.trainer(
        after="""
        import time
        class Stall(transformers.TrainerCallback):
            def on_optimizer_step(self, args, state, control, **_):
                time.sleep(0.5 * (state.global_step > 4))
        trainer.add_callback(Stall())
        """
    )
    assert codes(bench.health()) == {"health.slowdown"}


@thorough
@pytest.mark.parametrize(
    ("training", "code"), [("save_only_model", "resume.optimizer_lost"), ("ignore_data_skip", "resume.data_order")]
)
def test_settings_that_break_resuming(bench, training, code):
    bench.recipe["training"][training] = True
    assert {code, "resume.diverged"} <= codes(bench.resume())


@thorough
@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        pytest.param("", "trainer._load_from_checkpoint = lambda *_: None", "resume.adapter_lost", marks=slow),
        ("", FORGETS_THE_SCHEDULE, "resume.schedule"),
        ("", "train = trainer.train; trainer.train = lambda **_: train()", "resume.restarted"),
        ("torch.seed()", "", "resume.unseeded_init"),
        pytest.param(
            "setup.lora.lora_dropout = 0.5", "trainer._load_rng_state = lambda *_: None", "resume.diverged", marks=slow
        ),
    ],
)
def test_trainers_that_break_resuming(bench, before, after, code):
    bench.trainer(before=before, after=after)
    assert code in codes(bench.resume())


@thorough
def test_an_adapter_that_is_restored_in_another_precision_only_warns(bench):
    bench.recipe["base"]["dtype"] = "bfloat16"
    verdict = bench.resume()
    assert (codes(verdict), warned(verdict)) == (set(), {"resume.precision"})
