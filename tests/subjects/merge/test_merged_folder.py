"""A merge changes weights and nothing else, and a folder merged elsewhere is compared with its base."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pytest_qlora import checks
from pytest_qlora.cli import build_app
from pytest_qlora.subjects.merge.measure import merged_model
from tests.support.adapters import edit_json
from tests.support.project import RECIPE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS, NAMED = "model.safetensors", "additional_chat_templates/rag.jinja"


def judge(project):
    return checks.merges_faithfully(merged_model(project.lab()), drift_at_most=0.25, scores_within=0.15)


def tensors(folder):
    from safetensors.torch import load_file

    return {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}


def store(folder, values):
    from safetensors.torch import save_file

    save_file(values, folder / WEIGHTS, {"format": "pt"})


def own_copy_of_the_base(project):
    """Copy the base, and add the extra files and tensors that real checkpoints have and transformers ignores."""
    import torch

    base = Path(shutil.copytree(project.recipe["base"]["model"], project.root / "base"))
    project.recipe["base"]["model"] = "base"
    store(base, tensors(base) | {"mtp.fc.weight": torch.arange(8.0)})
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    (base / NAMED).parent.mkdir()
    (base / NAMED).write_text("{{ documents }}")
    return base


@pytest.mark.parametrize(
    "name", [pytest.param("qwen3_5+text", marks=pytest.mark.thorough), pytest.param("gemma3", marks=pytest.mark.slow)]
)
def test_only_the_language_models_weights_change(judging, name):
    project = judging(name)
    base, out = own_copy_of_the_base(project), project.root / "out"
    edit_json(base / "generation_config.json", repetition_penalty=1.3, temperature=0.6)
    for file in base.rglob("*.*"):
        file.chmod(0o640)
    project.recipe["quantization"] = RECIPE["quantization"]
    result = CliRunner().invoke(build_app(), ["merge", str(out), "--recipe", str(project.save())])
    assert result.exit_code == 0, result.output

    before, after = tensors(base), tensors(out)
    assert before.keys() == after.keys()
    changed = [key for key in before if not before[key].equal(after[key])]
    assert changed
    assert all("language_model" in key for key in changed)
    files = {file.relative_to(base) for file in base.rglob("*.*")}
    assert {file.relative_to(out) for file in out.rglob("*.*")} == files
    assert {(out / file).stat().st_mode & 0o777 for file in files} == {0o640}
    differing = {str(file) for file in files if (base / file).read_bytes() != (out / file).read_bytes()}
    assert differing == {WEIGHTS, "generation_config.json"}
    generation = json.loads((out / "generation_config.json").read_text())
    assert (generation["temperature"], generation.get("repetition_penalty")) == (0.6, None)
    assert "repetition_penalty" in result.output


@pytest.fixture
def merged_elsewhere(judging):
    """Return a project, and the folder that plain PEFT merged its adapter into."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def make(name="qwen3+thinks"):
        project = judging(name)
        base, folder = project.recipe["base"]["model"], project.root / "merged"
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), project.recipe["adapter"]["path"])
        model.merge_and_unload().save_pretrained(folder)
        AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        project.recipe["merge"] = {"path": "merged"}
        return project, folder

    return make


def stale_shard(project, folder):
    shutil.copy(Path(project.recipe["base"]["model"], WEIGHTS), folder / "model-00001-of-00001.safetensors")


def in_config(**changes):
    return lambda project, folder: edit_json(folder / "config.json", **changes)


def in_tensors(change):
    return lambda project, folder: store(folder, change(tensors(folder)))


HARMS = {
    "another set of weights": (stale_shard, "merge.stale_weights"),
    "quantization_config": (in_config(quantization_config={"load_in_4bit": True}), "merge.config"),
    "rope_theta": (in_config(rope_parameters={"rope_type": "default", "rope_theta": 9e3}), "merge.config"),
    "model.norm.weight": (in_tensors(lambda t: {k: t[k] for k in t if k != "model.norm.weight"}), "merge.tensors"),
    "different size": (in_tensors(lambda t: t | {"model.norm.weight": t["model.norm.weight"][:8]}), "merge.tensors"),
    "PEFT's names": (
        in_tensors(lambda t: {k.replace("q_proj", "q_proj.base_layer"): t[k] for k in t}),
        "merge.tensors",
    ),
    "mtp.fc": (lambda project, folder: own_copy_of_the_base(project), "merge.tensors"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("named", HARMS)
def test_a_folder_that_differs_from_its_base_is_refused_with_the_cause(merged_elsewhere, named):
    project, folder = merged_elsewhere()
    harm, code = HARMS[named]
    harm(project, folder)
    first = judge(project).violations[0]
    assert first.code == code
    assert named.replace("another set", "one set") in first.message


def test_a_plain_merge_holds_and_a_key_that_only_moved_is_a_warning(merged_elsewhere):
    project, folder = merged_elsewhere()
    edit_json(folder / "config.json", use_cache=False, pad_token_id=1, unsloth_version="1")
    verdict = judge(project)
    assert (verdict.status, verdict.warnings) == ("held", [])

    base = Path(shutil.copytree(project.recipe["base"]["model"], project.root / "base"))
    config = json.loads((base / "config.json").read_text())
    theta = config.pop("rope_parameters")["rope_theta"]
    (base / "config.json").write_text(json.dumps(config | {"rope_theta": theta}))
    project.recipe["base"]["model"] = "base"
    verdict = judge(project)
    assert verdict.status == "held"
    assert "rope_theta" in str(verdict.warnings[0])


@pytest.mark.thorough
def test_a_merge_of_the_text_class_has_lost_its_class_and_its_tower(merged_elsewhere):
    verdict = judge(merged_elsewhere("qwen3_5+text")[0])
    assert "Qwen3_5ForConditionalGeneration" in str(verdict)
    assert "visual" in str(verdict)
