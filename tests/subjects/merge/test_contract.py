"""The merge contract and `qlora merge`."""

import json
import math
import shutil

import pytest
from typer.testing import CliRunner

from pytest_qlora import checks, faults
from pytest_qlora.cli import build_app
from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.merge.evidence import Fit, Merged, MergedScores
from pytest_qlora.subjects.merge.measure import merged_model
from pytest_qlora.subjects.quality.evidence import Answer, Pair
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import adapters, tiny
from tests.support.adapters import edit_config, edit_json, save, tuned
from tests.support.project import QUALITY

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def judge(merged):
    return checks.merges_faithfully(merged, drift_at_most=0.25, scores_within=0.15)


def codes(merged):
    return [violation.code for violation in judge(merged).violations]


def export(model, folder, dtype=None):
    """Merge with plain PEFT, as a user's own script would."""
    model.merge_and_unload().to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return {"path": str(folder)}


def test_the_dequantized_merge_is_promoted_with_both_controls_caught(project):
    project.use(*QUALITY, "merge")
    outcome = project.gate()
    assert (outcome.code, outcome.decision) == (0, "PROMOTE"), outcome.text
    merged = outcome.evidence("Merged")[0]
    assert merged["ways"]["dequantized"] < merged["ways"]["original"]
    assert merged["cohorts"].keys() == project.recipe["cohorts"].keys()
    assert f"merged/{merged['path']}/model.safetensors" in [subject["name"] for subject in outcome.receipt["subject"]]


@pytest.mark.thorough
def test_a_merge_into_the_original_base_holds_where_its_scores_do(project):
    project.use("merge")
    project.recipe["merge"] = {"into": "original"}
    outcome = project.run()
    assert outcome.code == 0, outcome.text
    merged = outcome.evidence("Merged")[0]
    assert merged["on_original_base"]
    assert "merge.other_precision" in json.dumps(outcome.receipt)
    assert merged["ways"]["dequantized"] < merged["ways"]["original"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kind", "quantization"),
    [
        *(("qwen3", kind, NF4) for kind in ("dora", "saved", "tokens", "head", "embedding")),
        ("llama", "pissa", None),
        ("llama", "loftq", None),
        ("llama", "rslora", {"load_in_8bit": True}),
        ("gpt2", "all-linear", NF4),
        ("qwen3_moe", "all-linear", NF4),
    ],
)
def test_every_kind_merges_and_is_paired_with_the_true_base(
    lab_for, random_base, tmp_path, architecture, kind, quantization
):
    base = random_base(architecture)
    adapter = save(tuned(base, architecture, **adapters.settings_of(architecture)[kind]), tmp_path / "adapter")
    lab = lab_for(base, adapter, **({"quantization": quantization} if quantization else {}))
    merged = merged_model(lab)
    assert judge(merged), str(judge(merged))
    assert merged.fit.drift_nats < (0.1 if kind == "rslora" else 0.001) * merged.fit.effect_nats
    if kind in ("dora", "tokens", "pissa"):
        assert codes(merged_model(lab, faults.LostTune())) == ["merge.lost"]
        assert "merge.applied_twice" in codes(merged_model(lab, faults.AppliedTwice()))
    if quantization is None:
        assert [pair.base.text for pair in Cohorts(lab)["copy"].pairs[:4]] == plain_answers(base, 4)


def plain_answers(base, rows):
    from transformers import AutoModelForCausalLM

    model, words = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    prompts = words(
        [f"<user> {row['prompt']} <end> <assistant>" for row in tiny.rows("copy", 300, rows)], return_tensors="pt"
    )
    return words.batch_decode(model.generate(**prompts, max_new_tokens=3)[:, -3:], skip_special_tokens=True)


@pytest.mark.slow
def test_a_grown_vocabulary_is_merged_with_its_tokenizer(lab_for, random_base, tmp_path):
    base, words = random_base("llama"), tiny.tokenizer()
    words.add_tokens(list("abcd"))
    adapter = save(tuned(base, grow=4, modules_to_save=["embed_tokens", "lm_head"]), tmp_path / "adapter", words)
    lab = lab_for(base, adapter, quantization=NF4)
    merged = merged_model(lab)
    assert judge(merged), str(judge(merged))
    assert json.loads((merged.path / "config.json").read_text())["vocab_size"] == 39
    assert "merge.lost" in codes(merged_model(lab, faults.LostTune()))


@pytest.mark.slow
def test_pissa_on_a_quantized_base_says_what_to_do(lab_for, random_base, tmp_path):
    base = random_base("llama")
    lab = lab_for(base, save(tuned(base, init_lora_weights="pissa"), tmp_path / "adapter"), quantization=NF4)
    with pytest.raises(BadInput, match=r"leave out \[quantization\]"):
        merged_model(lab)


@pytest.mark.slow
def test_a_small_tune_is_lost_in_four_bits(lab_for, tiny_base, tmp_path):
    adapter = save(tuned(tiny_base, size=0.001), tmp_path / "adapter")
    assert codes(merged_model(lab_for(tiny_base, adapter, quantization=NF4, merge={"into": "quantized"}))) == [
        "merge.lost"
    ]


@pytest.mark.slow
def test_a_requantized_export_of_a_large_tune_holds(lab_for, tiny_base, tmp_path):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    adapter = save(tuned(tiny_base), tmp_path / "adapter")
    export(tuned(tiny_base), tmp_path / "whole")
    small = AutoModelForCausalLM.from_pretrained(
        tmp_path / "whole", quantization_config=BitsAndBytesConfig(**NF4), device_map="cpu"
    )
    save(small, tmp_path / "small")
    merged = merged_model(lab_for(tiny_base, adapter, merge={"path": "small"}))
    assert merged.quantization_nats > 0
    assert judge(merged), str(judge(merged))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trained", "misread", "code"),
    [
        ({}, {"lora_alpha": 16}, "merge.applied_twice"),
        ({}, {"lora_alpha": 4}, "merge.scale"),
        ({"use_rslora": True}, {"use_rslora": False}, "merge.scale"),
    ],
)
def test_an_export_at_another_scale_is_named(lab_for, tiny_base, tmp_path, trained, misread, code):
    adapter = save(tuned(tiny_base, size=0.02, **trained), tmp_path / "adapter")
    merge = export(tuned(tiny_base, size=0.02, **misread), tmp_path / "export")
    assert codes(merged_model(lab_for(tiny_base, adapter, merge=merge))) == [code]


@pytest.mark.slow
def test_a_tiny_update_drifts_in_bfloat16(lab_for, tiny_base, tmp_path):
    adapter = save(tuned(tiny_base, size=0.0005), tmp_path / "adapter")
    assert judge(merged_model(lab_for(tiny_base, adapter)))
    assert codes(merged_model(lab_for(tiny_base, adapter, merge={"dtype": "bfloat16"}))) == ["merge.drift"]


@pytest.mark.thorough
def test_pefts_own_merge_of_a_tied_head_drifts(lab_for, random_base, tmp_path):
    base, settings = random_base("qwen3"), {"target_modules": ["q_proj", "lm_head"]}
    adapter = save(tuned(base, **settings), tmp_path / "adapter")
    merge = export(tuned(base, **settings), tmp_path / "export")
    assert codes(merged_model(lab_for(base, adapter, merge=merge))) == ["merge.drift"]


@pytest.mark.thorough
def test_an_export_with_another_template_or_stop_token_is_named_even_after_it_held(lab_for, tiny_base, tmp_path):
    adapter, folder = save(tuned(tiny_base), tmp_path / "adapter"), tmp_path / "export"
    merge = export(tuned(tiny_base), folder)
    assert judge(merged_model(lab_for(tiny_base, adapter, merge=merge)))
    edit_json(folder / "generation_config.json", eos_token_id=5)
    (folder / "chat_template.jinja").write_text(f"<system> {tiny.TEMPLATE}")
    assert codes(merged_model(lab_for(tiny_base, adapter, merge=merge)))[:2] == ["merge.tokenizer", "merge.stop_tokens"]


@pytest.mark.slow
def test_the_command_delivers_only_a_merge_that_holds_and_never_overwrites(lab_for, tiny_base, tmp_path):
    adapter = save(tuned(tiny_base, size=0.001), tmp_path / "adapter")
    recipe = lab_for(tiny_base, adapter, quantization=NF4).recipe.file

    def run(*arguments):
        return CliRunner().invoke(build_app(), ["merge", *map(str, arguments), "--recipe", str(recipe), "--json"])

    lost = run(tmp_path / "model", "--into", "quantized")
    assert (lost.exit_code, json.loads(lost.stdout)["violations"][0]["code"]) == (1, "merge.lost")
    assert not (tmp_path / "model").exists()
    held = run(tmp_path / "model")
    assert (held.exit_code, json.loads(held.stdout)["figures"]["closest"]) == (0, "dequantized")
    assert "never overwritten" in str(run(tmp_path / "model").exception)
    assert run("--judge", tmp_path / "model").exit_code == 0
    assert "not merged yet" in str(run("--judge", adapter).exception)
    shutil.copytree(adapter, tmp_path / "other")
    edit_config(tmp_path / "other", lora_alpha=32)
    assert run("--judge", tmp_path / "model", "--adapter", tmp_path / "other").exit_code == 1


@pytest.mark.thorough
def test_an_export_at_a_weaker_scale_without_the_bases_files_and_settings(lab_for, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    adapter = save(tuned(base, size=0.02), tmp_path / "adapter")
    merge = export(tuned(base, size=0.02, lora_alpha=4), tmp_path / "export")
    edit_json(tmp_path / "export/generation_config.json", repetition_penalty=1.3)
    merged = merged_model(lab_for(base, adapter, merge=merge))
    assert codes(merged) == ["merge.scale"]
    assert {found.code for found in judge(merged).warnings} == {"merge.side_files", "merge.generation"}
    tight = checks.merges_faithfully(merged, drift_at_most=1, scores_within=0.01)
    assert (tight.status, tight.doubt.code) == ("inconclusive", "merge.inconclusive")


@pytest.mark.thorough
def test_an_export_of_another_adapter_loses_scores(lab_for, tiny_base, tmp_path):
    adapter = save(tuned(tiny_base, size=0.02), tmp_path / "adapter")
    merge = export(tuned(tiny_base, size=1), tmp_path / "export")
    assert "merge.scores" in codes(merged_model(lab_for(tiny_base, adapter, merge=merge)))


@pytest.mark.thorough
def test_the_merge_of_an_adapter_that_learnt_nothing_cannot_be_told_from_the_base(project, tiny_base):
    save(tuned(tiny_base, size=0), project.root / "idle")
    project.recipe = {
        "base": {"model": str(tiny_base), "dtype": "bfloat16"},
        "adapter": {"path": "idle"},
        "cohorts": {"language": project.recipe["cohorts"]["language"]},
    }
    verdict = judge(merged_model(project.lab()))
    assert (verdict.status, verdict.doubt and verdict.doubt.code) == ("inconclusive", "merge.no_effect"), str(verdict)


def evidence(drift=0.0, kept=1.0, effect=1.0, losses=0, groups=100, **changes):
    pairs = [
        Pair(line=n, prompt="", base=Answer(score=0), adapter=Answer(score=n >= losses), group=str(n % groups))
        for n in range(100)
    ]
    scores = MergedScores(
        name="task", scorer="exact", pairs=pairs, max_new_tokens=1, batch_size=1, leakage_checked=True, judged=[1] * 100
    )
    fit = Fit(effect_nats=effect, drift_nats=drift, kept=kept, aside_nats=drift, from_doubled_nats=1)
    plain = {"path": "m", "into": "dequantized", "quantized": False, "holds_adapter_files": False, "ways": {}}
    plain |= {"missing_stop_tokens": [], "retokenized_rows": 0, "positions": 9, "finite": True, "noise_nats": 0}
    plain |= {"on_original_base": False, "quantization_nats": 1, "fit": fit, "cohorts": {"task": scores}}
    return Merged(**plain | changes)


@pytest.mark.parametrize(
    ("changes", "headline"),
    [
        ({"drift": 0.25}, "the merge keeps"),
        ({"drift": 0.251}, "merge.drift"),
        ({"drift": 0.251, "effect": 2}, "the merge keeps"),
        ({"drift": 0.251, "noise_nats": 0.01}, "the merge keeps"),
        ({"drift": 1, "quantized": True}, "the merge keeps"),
        ({"drift": 1, "quantized": True, "kept": 0.7}, "merge.scale"),
        ({"noise_nats": 0.5}, "merge.no_effect"),
        ({"effect": 0}, "merge.no_effect"),
        ({"effect": math.nan}, "merge.no_effect"),
        ({"drift": math.nan, "finite": False}, "evidence.not_finite"),
        ({"cohorts": {}}, "evidence.empty"),
        ({"losses": 15}, "merge.inconclusive"),
        ({"groups": 5}, "merge.inconclusive"),
        ({"losses": 40}, "merge.scores"),
    ],
)
def test_limits(changes, headline):
    assert judge(evidence(**changes)).headline.startswith(headline)
