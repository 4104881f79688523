"""`qlora verify --rerun`."""

import shutil
from pathlib import Path

import pytest

from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.gate.reproduction import reproduce
from tests.support import tiny
from tests.support.receipts import RECEIPT, evidence, load, package, result


@pytest.mark.slow
def test_a_reviewer_measures_again_from_the_receipt_the_package_and_the_project(finished, qlora, tmp_path):
    finished("promoted")
    sent = shutil.copytree(package(), tmp_path / "package")
    receipt = shutil.copy(RECEIPT, tmp_path / "theirs.json")
    shutil.rmtree("qlora-out")
    assert "--package" in qlora("verify", receipt, "--rerun").text
    ran = qlora("verify", receipt, "--rerun", "--package", sent, "-k", "not rank and not clean_load", "--json")
    assert (ran.code, ran.json["violations"], ran.json["rerun"]["environment"]) == (0, [], [])
    figures = {(f["item"], f["name"]): (f["author"], f["rerun"]) for f in ran.json["rerun"]["figures"]}
    assert figures["cohort task", "equal answers of the adapter"] == (64, 64)
    assert len(set(figures["test_task_gain.py::test_task_improves[candidate]", "delta"])) == 1
    assert {item.partition(".")[0] for item in ran.json["rerun"]["not_measured"]} == {
        "test_rank_frontier",
        "test_clean_load",
    }


def test_nothing_is_run_for_a_refused_receipt(finished, qlora):
    finished("other")
    Path("scorers.py").write_text("open('ran', 'w')")
    ran = qlora("verify", "--rerun")
    assert (ran.code, "nothing was run again" in ran.text, Path("ran").exists()) == (1, True, False)


def _lose(rows):
    def edit(statement):
        for pair in [pair for pair in evidence(statement, "task-gain")["pairs"] if pair["adapter"]["score"]][:rows]:
            pair["adapter"] |= {"score": 0.0, "text": "other"}

    return edit


def _status(contract, status):
    return lambda statement: result(statement, contract).update(status=status)


@pytest.mark.hand_made
@pytest.mark.parametrize(
    ("edit", "same_device", "other_device"),
    [
        (_lose(0), [], []),
        (_lose(3), ["rerun.outputs"], []),
        (_lose(4), ["rerun.outputs"], ["rerun.outputs"]),
        (_status("memory-ledger", "skipped"), [], []),
        (_status("memory-ledger", "violated"), ["rerun.status"], []),
        (_status("task-gain", "inconclusive"), ["rerun.status"], []),
        (_status("task-gain", "violated"), ["rerun.status"], ["rerun.status"]),
        (lambda s: s["predicate"]["base"].update(weights_fingerprint="0" * 64), ["rerun.hash"], ["rerun.hash"]),
    ],
)
def test_what_may_differ_in_a_rerun(finished, edit, same_device, other_device):
    """Of 64 rows, three are within the tolerance."""
    finished("promoted")
    author, statement = Receipt.model_validate(load()), load()
    edit(statement)
    for expected in (same_device, other_device):
        found = reproduce(author, Receipt.model_validate(statement))
        assert [violation.code for violation in found.violations] == expected
        statement["predicate"]["environment"]["device"]["name"] = "another"
    assert [name for name, _, _ in found.environment] == ["device.name"]
    assert all(item.startswith("test_memory_ledger") for item in found.not_measured)
    assert found.not_measured


def test_a_second_run_of_another_adapter_other_limits_or_nothing_is_refused(project):
    def differences(*arguments):
        again = Receipt.model_validate(project.gate(*arguments).receipt)
        return {violation.code for violation in reproduce(author, again).violations}

    author = Receipt.model_validate(project.gate().receipt)
    assert differences() == set()
    assert "rerun.empty" in differences("-k", "nothing")
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    project.edit("contracts/test_task_gain.py", "0.10", "0.11")
    assert differences("-k", "candidate") == {"rerun.hash", "rerun.limit", "rerun.outputs", "rerun.status"}
