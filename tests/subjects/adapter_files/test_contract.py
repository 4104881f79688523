"""`qlora check` and the adapter-files contract."""

import json
import math
import pickle
import pkgutil
import shutil
import subprocess
import sys

import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.adapter_files.evidence import AdapterAuditJob
from pytest_qlora.subjects.adapter_files.measure import audit_alone
from pytest_qlora.subjects.package.measure import build_package
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import adapters, tiny
from tests.support.adapters import edit_config, edit_tensors, save, tuned

WEIGHTS = "adapter_model.safetensors"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def base(random_base):
    return random_base("llama")


@pytest.fixture
def adapter(base, tmp_path):
    return save(tuned(base), tmp_path / "adapter")


@pytest.fixture
def check(monkeypatch, base):
    """Check as `qlora check` does, but in this process. A fresh interpreter for each test would take minutes."""
    monkeypatch.setattr(Workers, "measure", lambda self, job: pkgutil.resolve_name(AdapterAuditJob.runs)(job))
    return lambda adapter, base=base: checks.files_are_sound(
        audit_alone(str(adapter), revision=None, base=base and str(base))
    )


def codes(found):
    return [violation.code.removeprefix("adapter.") for violation in found]


@pytest.mark.parametrize("kind", adapters.KINDS)
@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[pytest.mark.slow] * (name != "gpt2")) for name in adapters.ARCHITECTURES]
)
def test_healthy_adapters_hold(check, random_base, tmp_path, architecture, kind):
    base = random_base(architecture)
    verdict = check(save(tuned(base, architecture, **adapters.settings_of(architecture)[kind]), tmp_path), base)
    assert verdict, str(verdict)
    assert not verdict.unverified
    assert set(codes(verdict.warnings)) <= {"base_reference", "residual_base"}


def test_fused_experts_and_other_tasks_and_methods_hold(check, random_base, base, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    moe = random_base("qwen3_moe")
    experts = tuned(moe, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    assert check(save(experts, tmp_path / "experts"), moe)
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    assert check(save(peft.get_peft_model(classifier, config), tmp_path / "classifier"))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    verdict = check(save(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config), tmp_path / "prompt"))
    assert verdict
    assert verdict.unverified


def test_an_old_config_with_a_pickle_holds(check, adapter):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    old = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "enable_lora": None}
    old |= {"merge_weights": True, "target_modules": ["q_proj", "v_proj", "q_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(old))
    assert check(adapter)


def _set(suffix, value, where=...):
    def change(tensors):
        tensors[max(key for key in tensors if key.endswith(suffix))][where] = value
        return tensors

    return lambda folder: edit_tensors(folder, change)


def _rekey(rename):
    return lambda folder: edit_tensors(folder, lambda tensors: {rename(key): t for key, t in tensors.items()})


def _cut(name):
    return lambda folder: (folder / name).write_bytes((data := (folder / name).read_bytes())[: len(data) // 2])


def _retokenize(**changes):
    def change(folder):
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(changes.get("added", []))
        for name in changes.keys() - {"added"}:
            setattr(tokenizer, name, changes[name])
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)

    return change


def _stale(folder):
    import torch
    from safetensors.torch import load_file

    torch.save({key: tensor + 1 for key, tensor in load_file(folder / WEIGHTS).items()}, folder / "adapter_model.bin")


def _swap_tokens(folder):
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(
        text.replace('"low"', '"x"').replace('"high"', '"low"').replace('"x"', '"high"')
    )


def _rescaled_package(folder):
    (folder / "qlora-package.json").write_text(json.dumps({"lora": {"r": 4, "lora_alpha": 8, "use_rslora": True}}))


PLANTS = {
    "empty": (lambda folder: edit_tensors(folder, lambda _: {}), "empty"),
    "one zero B": (_set("lora_B.weight", 0), "zero_update"),
    "one zero A": (_set("lora_A.weight", 0), "zero_update"),
    "nan": (_set("lora_A.weight", math.nan, (0, 0)), "not_finite"),
    "inf": (_set("lora_B.weight", math.inf, (0, 0)), "not_finite"),
    "prefix": (_rekey(lambda key: f"_orig_mod.{key}"), "renamed_keys"),
    "mid-key": (_rekey(lambda key: key.replace("model.model.", "model._orig_mod.model.")), "renamed_keys"),
    "wrapped twice": (_rekey(lambda key: f"base_model.model.{key}"), "renamed_keys"),
    "adapter name": (_rekey(lambda key: key.replace(".weight", ".default.weight")), "renamed_keys"),
    "one missing": (lambda folder: edit_tensors(folder, lambda t: dict(list(t.items())[1:])), "missing_tensors"),
    "fewer targets": (lambda folder: edit_config(folder, target_modules=["q_proj"]), "unexpected_tensors"),
    "rank": (lambda folder: edit_config(folder, r=8), "shape"),
    "alpha": (lambda folder: edit_config(folder, lora_alpha=0), "scaling"),
    "edited package": (_rescaled_package, "scaling"),
    "typo": (lambda folder: edit_config(folder, target_modules=["q_proj", "v_proj", "k_prj"]), "unmatched"),
    "no target": (lambda folder: edit_config(folder, target_modules=["query"]), "unmatched"),
    "misspelt saved": (lambda folder: edit_config(folder, modules_to_save=["lm_haed"]), "unmatched"),
    "no such layer": (lambda folder: edit_config(folder, layers_to_transform=[0, 1, 7]), "unmatched"),
    "head not saved": (lambda folder: edit_config(folder, modules_to_save=["lm_head"]), "missing_tensors"),
    "options that clash": (lambda folder: edit_config(folder, use_dora=True, lora_bias=True), "config"),
    "new option": (lambda folder: edit_config(folder, use_magic=True), "unknown_key"),
    "needs its data": (lambda folder: edit_config(folder, init_lora_weights="corda"), "residual_base"),
    "cut": (_cut(WEIGHTS), "truncated"),
    "cut config": (_cut("adapter_config.json"), "truncated"),
    "pointer": (lambda folder: (folder / WEIGHTS).write_text(POINTER), "lfs_pointer"),
    "config pointer": (lambda folder: (folder / "adapter_config.json").write_text(POINTER), "lfs_pointer"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "no_weights"),
    "mlx": (lambda folder: (folder / "adapter_config.json").write_text('{"lora_parameters": {}}'), "not_peft"),
    "stale": (_stale, "stale_weights"),
    "tokens not saved": (_retokenize(added=["a", "b"]), "vocabulary"),
    "other end token": (_retokenize(eos_token="<system>"), "stop_token"),
    "other closing token": (
        _retokenize(chat_template=tiny.TEMPLATE.replace("<end>", "<pad>")),
        "stop_token",
    ),
    "no template": (_retokenize(chat_template=None), "template"),
    "different ids": (_swap_tokens, "tokenizer"),
    "twin": (lambda folder: edit_config(folder, base_model_name_or_path="unsloth/x-bnb-4bit"), "base_reference"),
}


@pytest.mark.parametrize("name", PLANTS)
def test_a_planted_fault_is_the_only_one_named(check, adapter, name):
    plant, code = PLANTS[name]
    plant(adapter)
    assert codes(check(adapter).violations) == [code]


def test_an_unknown_key_that_switches_nothing_on_only_warns(check, adapter):
    edit_config(adapter, use_magic=None)
    verdict = check(adapter)
    assert verdict
    assert "unknown_key" in codes(verdict.warnings)


@pytest.mark.parametrize("reference", ["/home/someone/llama", "../llama", "models/llama", None])
def test_a_local_base_is_a_violation_unless_the_base_is_given(check, adapter, reference):
    edit_config(adapter, base_model_name_or_path=reference)
    assert codes(check(adapter, None).violations) == ["base_reference"]
    assert check(adapter)


def test_a_missing_recorded_base_is_inconclusive(check, adapter, tmp_path):
    edit_config(adapter, base_model_name_or_path=str(tmp_path / "gone"))
    assert check(adapter, None).doubt.code == "adapter.base_unavailable"


def test_no_tokenizer_is_a_violation_where_the_recorded_base_has_none_either(check, base, tmp_path):
    bare = shutil.copytree(base, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    tuned(bare).save_pretrained(tmp_path / "adapter")
    assert "no_tokenizer" in codes(check(tmp_path / "adapter", None).violations)


def test_targets_that_reach_one_layer_by_accident_warn(check, base, tmp_path):
    verdict = check(save(tuned(base, target_modules=["layers.0.self_attn.q_proj"]), tmp_path))
    assert verdict
    assert "few_layers" in codes(verdict.warnings)


def test_a_resized_vocabulary_needs_trained_rows_and_their_tokenizer(check, base, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list("abcd"))
    assert codes(check(save(tuned(base, grow=4), tmp_path / "untrained", tokenizer)).violations) == ["vocabulary"]
    for name, settings in enumerate(
        [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [36]}]
    ):
        model = tuned(base, grow=4, **settings)
        assert codes(check(save(model, tmp_path / f"bare{name}")).violations) == ["vocabulary"]
        verdict = check(save(model, tmp_path / f"whole{name}", tokenizer))
        assert verdict, str(verdict)
        assert "vocabulary" in codes(verdict.warnings)


def test_pissa_with_its_initializer_cleared_is_found_in_the_base(check, base, tmp_path):
    adapter = save(tuned(base, init_lora_weights="pissa", size=0.01), tmp_path)
    edit_config(adapter, init_lora_weights=True)
    assert codes(check(adapter).violations) == ["residual_base"]


def test_an_adapter_beside_a_whole_model_is_named(check, adapter, base):
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    assert codes(check(adapter).violations) == ["applied_twice"]


def test_a_pickle_of_objects_is_not_unpickled(check, adapter):
    (adapter / WEIGHTS).unlink()
    (adapter / "adapter_model.bin").write_bytes(pickle.dumps({"weights": adapter}, protocol=2))
    assert codes(check(adapter).violations) == ["unreadable"]


def test_a_folder_of_checkpoints_says_where_the_adapter_is(check, adapter):
    with pytest.raises(BadInput, match="its folder adapter has one"):
        check(adapter.parent)


@pytest.mark.thorough
def test_the_command_needs_no_project_and_only_the_base_config(adapter, base, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(base / "config.json", tmp_path / "bare")
    for file in adapter.glob("tokenizer*"):
        file.unlink()

    def run(name):
        command = [sys.executable, "-m", "pytest_qlora.cli", "check", name, "--base", "bare", "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, json.loads(done.stdout)

    code, found = run("adapter")
    assert (code, found["violations"]) == (0, [])
    assert {warning["code"] for warning in found["warnings"]} == {"adapter.base_reference", "adapter.no_tokenizer"}
    (adapter / WEIGHTS).write_text(POINTER)
    code, found = run("adapter")
    assert (code, found["violations"][0].keys()) == (1, {"code", "message"})
    assert run("./absent")[0] == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "bare"]


def test_the_contract_holds_with_both_controls_caught(project):
    project.use("adapter-files")
    outcome = project.run()
    assert outcome.code == 0, outcome.text
    found = [outcome.statuses("adapter-files", control) for control in (None, "RenamedKeys", "NonFiniteWeight")]
    assert found == [["held"], ["caught"], ["caught"]]


@pytest.mark.thorough
def test_norms_unfrozen_by_hand_are_named_until_they_are_saved(project):
    project.use("adapter-files")
    project.recipe["training"]["max_steps"] = 2
    project.edit("training/sft.py", "    return SFTTrainer(", "    trainer = SFTTrainer(")
    unfreeze = "    trainer.model.base_model.model.model.norm.weight.requires_grad_()\n    return trainer\n"
    project.edit("training/sft.py", "\n\nif __name__", f"{unfreeze}\n\nif __name__")
    assert "adapter.unsaved_weights" in project.run("-k", "candidate").reasons
    project.recipe["lora"]["modules_to_save"] = ["model.norm"]
    assert project.run().code == 0


@pytest.mark.slow
def test_a_package_is_refused_on_a_base_of_the_same_shape_with_other_weights(lab_for, base, adapter, tmp_path):
    package = build_package(lab_for(base, adapter)).path
    other = shutil.copytree(base, tmp_path / "other")
    edit_tensors(other, lambda tensors: {key: tensor.flip(0) for key, tensor in tensors.items()}, "model.safetensors")
    verdict = checks.does_not_regress(Cohorts(lab_for(other, package))["copy"], by_more_than=0.15)
    assert "packaged for base weights" in verdict.headline


@pytest.mark.parametrize(
    "step",
    [
        {"normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": ""}},
        {"pre_tokenizer": None},
        {"decoder": {"type": "Fuse"}},
    ],
    ids=lambda step: next(iter(step)),
)
def test_a_tokenizer_with_the_bases_ids_that_encodes_or_decodes_differently_is_a_violation(check, adapter, step):
    adapters.edit_json(adapter / "tokenizer.json", **step)
    [found] = check(adapter).violations
    assert found.code == "adapter.tokenizer"
    assert next(iter(step)) in found.message


def test_new_tokens_on_spare_rows_of_the_embedding_must_be_trained(check, base, tmp_path):
    from transformers import AutoModelForCausalLM

    padded, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    padded.resize_token_embeddings(64, mean_resizing=False)
    base = save(padded, tmp_path / "padded")
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    assert check(save(tuned(base), tmp_path / "only padding", tokenizer), base)
    tokenizer.add_tokens(["<new>"])
    assert codes(check(save(tuned(base), tmp_path / "untrained", tokenizer), base).violations) == ["vocabulary"]
    trained = tuned(base, trainable_token_indices=[len(tokenizer) - 1])
    assert check(save(trained, tmp_path / "trained", tokenizer), base)
