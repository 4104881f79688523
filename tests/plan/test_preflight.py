import pytest

from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.plan import predicted_ledger


def test_holds_for_a_named_card_with_no_gpu_here(project):
    project.use("preflight")
    project.recipe["target"] = {"gpu": "T4"}
    outcome = project.run()
    assert outcome.statuses("preflight") == ["held"], outcome.text
    assert outcome.statuses("preflight", "NominalCapacity") == ["caught"]
    assert {item["source"] for item in outcome.receipt["predicate"]["evidence"].values()} == {"predicted"}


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
    project.recipe["training"]["use_liger_kernel"] = True
    assert predicted_ledger(Lab(parse_recipe(project.recipe, project.save()))) == []
