"""The preflight contract and its controls."""

import pytest

from pytest_qlora import MiB, checks, faults
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.plan.evidence import PredictJob
from pytest_qlora.subjects.plan.measure import predicted_ledger, preflight
from tests.subjects.plan import reference
from tests.subjects.plan.conftest import SMALL
from tests.support.shapes import save_random_model


def test_holds_for_a_named_card_with_no_gpu_here(project):
    project.use("preflight")
    project.recipe["target"] = {"gpu": "T4"}
    outcome = project.run()
    assert outcome.statuses("preflight") == ["held"], outcome.text
    assert (
        outcome.statuses("preflight", "NominalCapacity") == outcome.statuses("preflight", "OversizedRank") == ["caught"]
    )
    assert {item["source"] for item in outcome.receipt["predicate"]["evidence"].values()} == {"predicted"}


def test_an_oversized_rank_escapes_a_prediction_that_is_constant(project, gut):
    def constant(prediction):
        sizes = {"allocated_bytes": 2 * MiB, "reserved_bytes": 2 * MiB, "outside_bytes": 0}
        tenants = {"tenant_bytes": {"weights": MiB, "activations": MiB, "optimizer": 0, "context": 0}}
        peaks = [peak.model_copy(update=sizes | tenants) for peak in prediction.peaks]
        return prediction.model_copy(update={"peaks": peaks, "squeezed": {}})

    project.use("preflight")
    project.recipe["target"] = {"gpu": "T4"}
    gut(PredictJob, constant)
    outcome = project.run()
    assert outcome.statuses("preflight") == ["held"], outcome.text
    assert outcome.statuses("preflight", "OversizedRank") == ["escaped"]


OTHER_RECIPES = {
    "one narrow target": ("llama", {"lora": {"target_modules": ["k_proj"], "layers_to_transform": [0]}}),
    "long rows": ("llama", {"training": {"max_length": 4096}, "target": {"expandable_segments": True}}),
    "DoRA with patterns": ("llama", {"lora": {"use_dora": True, "rank_pattern": {".*": 2}}}),
    "PiSSA with a saved head": ("llama", {"lora": {"init_lora_weights": "pissa", "modules_to_save": ["lm_head"]}}),
    "embeddings only": ("llama", {"lora": {"target_modules": ["embed_tokens"]}}),
    "no optimizer state": ("gpt2", {"training": {"optim": "sgd"}}),
    "classic trainer, paged": (
        "gemma2",
        {"trainer": {"build": "training/classic.py:build_trainer"}, "training": {"optim": "paged_adamw_8bit"}},
    ),
    "fused experts": ("qwen3_moe", {"lora": {"target_modules": [], "target_parameters": ["experts.down_proj"]}}),
    "a wide base": (SMALL, {"training": {"packing": True}}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_RECIPES)
def test_an_oversized_rank_overfills_the_largest_card_with_no_reserve(project, name):
    base, changes = OTHER_RECIPES[name]
    folder = reference.write_base(project.root, base) if base is SMALL else save_random_model(base, project.root / "b")
    project.recipe |= {"base": {"model": str(folder)}, "target": {"gpu": "H200"}}
    for table, values in changes.items():
        project.recipe[table] |= values
    planted = preflight(Lab(parse_recipe(project.recipe, project.save())), faults.OversizedRank())
    assert [found.code for found in checks.will_fit(planted, reserve=0).violations] == ["preflight.overage"]
    assert min(budget.persistent_bytes for budget in planted.budgets) >= planted.nominal_bytes


@pytest.mark.slow
def test_a_card_without_the_reserve_is_rejected_before_anything_is_measured(project):
    project.use("memory-ledger", "preflight")
    project.recipe["target"] = {"gpu": "T4", "capacity": "2.5 GiB"}
    outcome = project.gate("-v")
    assert outcome.decision == "REJECT"
    assert "preflight.overage" in outcome.text
    assert outcome.text.index("test_preflight.py::") < outcome.text.index("test_memory_ledger.py::")


def test_a_cpu_target_has_nothing_to_predict(project):
    project.use("preflight")
    if project.lab().machine.kind != "cpu":
        pytest.skip("this machine has a GPU")
    assert project.run().statuses("preflight") == ["not_applicable"]


def test_the_ledger_gets_a_prediction_only_for_what_can_be_traced(project):
    project.recipe["target"] = {"gpu": "T4"}
    phases = {(peak.phase, peak.step) for peak in predicted_ledger(project.lab())}
    assert {("load", None), ("backward", "typical"), ("backward", "worst"), ("save", None)} <= phases
    project.recipe["training"]["torch_compile"] = True
    assert predicted_ledger(Lab(parse_recipe(project.recipe, project.save()))) == []
