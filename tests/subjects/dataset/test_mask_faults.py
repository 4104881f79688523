"""Defects planted in a real tokenizer, template or collator are each reported with the right code."""

import json

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, processors

from tests.support import tiny
from tests.support.verdicts import codes, warned

slow, thorough = pytest.mark.slow, pytest.mark.thorough
COLLATE = """
inner = trainer.data_collator
def collate(rows):
    batch = inner(rows)
    {}
    return batch
trainer.data_collator = collate
"""
JOINED = """
def collate(rows):
    batch = {{key: torch.tensor([sum((row[key] for row in rows), [])]) for key in ("input_ids", "labels")}}
    restarts = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    return batch | {}
trainer.data_collator = collate
"""


def test_a_collator_that_masks_by_pad_id_loses_the_stop(bench):
    bench.recipe["training"] |= {"pad_token": "<end>", "completion_only_loss": False}
    bench.trainer(
        after="""
        lm = transformers.DataCollatorForLanguageModeling(setup.tokenizer, mlm=False)
        trainer.data_collator = lambda rows: lm([{"input_ids": row["input_ids"]} for row in rows])
        """
    )
    verdict = bench.masks()
    assert codes(verdict) == {"masks.stop_masked"}
    assert "600 of 600 rows" in verdict.headline


@thorough
@pytest.mark.parametrize(("saved", "found"), [(None, {"masks.untrained_token"}), (["lm_head"], set())])
def test_an_untrained_end_token_in_a_frozen_head(bench, saved, found):
    file = bench.base() / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"][36:] = tensors["lm_head.weight"][1]
    save_file(tensors, file, metadata={"format": "pt"})
    bench.recipe["lora"] |= {"modules_to_save": saved} if saved else {}
    assert codes(bench.masks()) == found


@thorough
def test_an_eos_that_does_not_stop_the_reloaded_base(bench):
    (bench.base() / "chat_template.jinja").unlink()
    assert bench.masks()
    bench.recipe["training"]["eos_token"] = "<system>"
    assert codes(bench.masks()) == {"masks.stop_token"}


def with_a_bos(bench):
    folder = bench.base()
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = processors.TemplateProcessing(single="<system> $A", special_tokens=[("<system>", 5)])
    core.save(str(folder / "tokenizer.json"))
    bench.update(folder / "tokenizer_config.json", bos_token="<system>")
    (folder / "chat_template.jinja").write_text("{{ bos_token }} " + tiny.TEMPLATE)


@thorough
def test_two_bos_tokens_from_rendered_text_or_from_the_trainer(bench):
    with_a_bos(bench)
    assert bench.masks()
    bench.trainer(
        before="""
        again = lambda row: {"input_ids": [5, *row["input_ids"]], "labels": [-100, *row["labels"]]}
        setup = dataclasses.replace(setup, train_dataset=setup.train_dataset.map(again))
        """
    )
    assert codes(bench.masks()) == {"masks.double_bos"}
    bench.trainer()
    texts = [f"<system> <user> {row['prompt']} <end> <assistant> low <end>" for row in tiny.rows("sort", 0, 40)]
    bench.project.write_rows("train.jsonl", [{"text": text} for text in texts])
    assert codes(bench.masks()) == codes(bench.data()) == {"masks.double_bos"}


@slow
@pytest.mark.parametrize(
    "after",
    [
        'setup.tokenizer.chat_template = setup.tokenizer.chat_template.replace("<assistant> {%", "<system> {%")',
        "setup.tokenizer.chat_template = None",
        COLLATE.format('batch["input_ids"][:, 0] = 5'),
    ],
    ids=["another is shipped", "none is shipped", "the trainer writes its own"],
)
def test_serving_with_another_template(bench, after):
    bench.trainer(after=after)
    assert codes(bench.masks()) == {"masks.prompt_not_prefix"}


@thorough
def test_an_adapter_from_elsewhere_is_served_with_its_own_tokenizer(bench):
    adapter = bench.project.copy_of_the_candidate("theirs")
    bench.recipe["adapter"] = {"path": "theirs"}
    assert not codes(bench.masks()) | warned(bench.masks())
    bench.update(adapter / "tokenizer_config.json", padding_side="right")
    assert warned(bench.masks()) == {"masks.right_padding"}
    (adapter / "chat_template.jinja").write_text("<system> " + tiny.TEMPLATE)
    assert codes(bench.masks()) == {"masks.prompt_not_prefix"}


@thorough
@pytest.mark.parametrize(
    ("opening", "found"),
    [
        ("<system> {{ strftime_now('%d') }} <end> ", {"masks.template_date"}),
        ("{% if strftime_now is defined %}{% set unused = strftime_now('%d') %}{% endif %}", set()),
    ],
)
def test_a_template_that_reads_the_clock(bench, opening, found):
    bench.template(opening + tiny.TEMPLATE)
    assert codes(bench.masks()) == found


@slow
def test_a_template_that_strips_or_opens_the_thinking(bench):
    rows = [row | {"completion": f"<think> w1 w2 </think> {row['completion']}"} for row in tiny.rows("sort", 0, 40)]
    bench.project.write_rows("train.jsonl", rows)
    assert bench.masks()
    bench.template(tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    assert codes(bench.masks()) == {"masks.answer_altered"}
    bench.project.write_rows("train.jsonl", tiny.rows("sort", 0, 40))
    bench.template(tiny.TEMPLATE.replace("<assistant> {%", "<assistant> <think> {%"))
    assert codes(bench.masks()) == {"masks.prompt_not_prefix"}


@thorough
@pytest.mark.parametrize(
    ("change", "code"),
    [
        ('batch["labels"][:] = -100', "masks.all_masked"),
        ('batch["labels"][::3] = -100', "masks.all_masked"),
        ('batch["labels"][:, 6] = -100', "masks.answer_masked"),
        ('batch["labels"] = batch["labels"].roll(-1, 1)', "masks.labels_shifted"),
        ("batch = {key: value[:, :-1] for key, value in batch.items()}", "masks.stop_masked"),
    ],
)
def test_a_collator_that_corrupts_the_labels(bench, change, code):
    bench.trainer(after=COLLATE.format(change))
    assert codes(bench.masks()) == {code}


@thorough
def test_a_collator_that_pads_the_labels_with_the_pad_token(bench):
    rows = [row | {"prompt": row["prompt"] + " w1" * (at % 3)} for at, row in enumerate(tiny.rows("sort", 0, 40))]
    bench.project.write_rows("train.jsonl", rows)
    bench.trainer(after=COLLATE.format('batch["labels"][batch["attention_mask"] == 0] = 0'))
    assert codes(bench.masks()) == {"masks.padding_supervised"}


@slow
@pytest.mark.parametrize("every", [1, 3])
def test_rows_that_trl_drops_for_having_no_label(bench, every):
    bench.trainer(
        on="sft",
        before=f"""
        masked = lambda row, at: {{"labels": row["labels"] if at % {every} else [-100] * len(row["labels"])}}
        setup = dataclasses.replace(setup, train_dataset=setup.train_dataset.map(masked, with_indices=True))
        """,
    )
    verdict = bench.masks()
    assert (codes(verdict), verdict.figures["rows_trained"]) == ({"masks.all_masked"}, 600 - 600 // every)


@pytest.mark.parametrize(
    ("column", "training", "code"),
    [
        ("prompt", {}, "masks.dropped"),
        pytest.param("completion", {}, "masks.truncated", marks=thorough),
        pytest.param("completion", {"packing": True}, "masks.truncated", marks=slow),
        pytest.param("prompt", {"truncation_mode": "keep_end"}, "masks.truncated", marks=slow),
    ],
)
def test_rows_that_do_not_fit(bench, column, training, code):
    rows = tiny.rows("sort", 0, 80)
    rows[:60] = [row | {column: " ".join([row[column]] * 20)} for row in rows[:60]]
    bench.project.write_rows("train.jsonl", rows)
    bench.recipe["training"] |= training
    masks, audit = bench.masks(), bench.data()
    assert (codes(masks), codes(audit)) == ({code}, {"data.truncated"})
    assert "60 of 80 rows" in masks.headline
    assert "60 of 80 rows" in audit.headline
    assert masks.figures["supervised_tokens"] == audit.figures["supervised_tokens"]


@slow
def test_long_rows_that_packing_splits_are_whole(bench):
    rows = [row | {"completion": " ".join([row["prompt"]] * 10)} for row in tiny.rows("sort", 0, 40)]
    bench.project.write_rows("train.jsonl", rows)
    bench.recipe["training"] |= {"packing": True, "packing_strategy": "bfd_split"}
    verdict = bench.masks()
    assert (codes(verdict), verdict.figures["rows_trained"]) == (set(), 40)


@slow
def test_answer_only_loss_asked_of_plain_text(bench):
    bench.project.write_rows("train.jsonl", [{"text": " ".join(row.values())} for row in tiny.rows("sort", 0, 40)])
    assert bench.masks()
    bench.recipe["training"]["completion_only_loss"] = True
    assert codes(bench.masks()) == {"masks.prompt_supervised"}


@slow
@pytest.mark.parametrize(
    ("more", "leaks"),
    [
        ("{}", True),
        ('{"position_ids": restarts}', False),
        ('{"position_ids": restarts, "attention_mask": torch.ones_like(restarts)}', True),
        ('{"position_ids": restarts, "use_cache": True}', True),
    ],
)
def test_packed_rows_that_see_each_other(bench, more, leaks):
    bench.trainer(after=JOINED.format(more))
    assert codes(bench.masks()) == ({"masks.packing_leak"} if leaks else set())


@thorough
def test_wrapped_packing_leaks(bench):
    bench.recipe["training"] |= {"packing": True, "packing_strategy": "wrapped", "max_length": 20}
    assert codes(bench.masks()) == {"masks.packing_leak"}


@slow
def test_rows_repeated_before_the_split_or_retyped(bench):
    copies = tiny.rows("sort", 0, 3) + [
        row | {"prompt": f" {row['prompt'].upper()}"} for row in tiny.rows("sort", 3, 2)
    ]
    bench.project.write_rows("validation.jsonl", copies + tiny.rows("sort", 300, 1) + tiny.rows("sort", 500, 14))
    bench.recipe["data"]["validation"] = "validation.jsonl"
    messages = [violation.message for violation in bench.data().violations if violation.code == "data.leakage"]
    assert len(messages) == 2
    assert messages[0].startswith("5 of 20 rows (25.0%) of validation.jsonl are also in train.jsonl")
    assert messages[1].startswith("1 of 64 rows (1.6%) of task.jsonl are also in validation.jsonl")


@slow
def test_tool_calls_and_several_turns_are_supervised(bench):
    turns = [
        ("human", "sort w1 w2"),
        ("function_call", json.dumps({"name": "f", "arguments": {}})),
        ("observation", "w3"),
    ]
    turns += [("gpt", "low"), ("human", "copy w4 w5"), ("gpt", "w4")]
    bench.project.write_rows("train.jsonl", [{"conversations": [{"from": a, "value": b} for a, b in turns]}])
    bench.recipe["training"]["max_length"] = 64
    verdict = bench.masks()
    assert verdict
    assert verdict.details[1].count("«") == 3
    assert "«low <end>»" in verdict.details[1]
