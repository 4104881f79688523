"""Every way in which a run can fall short, serially and under xdist."""

import pytest

from tests.support import tiny

GAIN = "contracts/test_task_gain.py"
ASSERT = '    assert checks.improves(cohorts["task"], by_at_least=0.10)'


@pytest.fixture(params=[(), pytest.param(("-n", "2"), marks=pytest.mark.slow)], ids=["serial", "xdist"])
def gate(request, project):
    """Runs the gate, after a healthy run whose PROMOTE receipt and cache must not carry over."""
    assert project.gate().decision == "PROMOTE"

    def run(*arguments, **options):
        outcome = project.gate(*arguments, *request.param, **options)
        assert outcome.code != 0
        assert outcome.decision != "PROMOTE"
        return outcome

    return run


EDITS = {
    "skipped": ("def test", '@pytest.mark.skip(reason="later")\ndef test', "task-gain: skipped: later"),
    "skipped in the body": (ASSERT, '    pytest.skip("later")', "the control was skipped"),
    "xfailed in the body": (ASSERT, '    pytest.xfail("later")', "xfail cannot be used"),
    "forgotten assert": ("assert checks", "checks", "was never asserted"),
    "assert of a tuple": (ASSERT, ASSERT.replace("assert ", "assert (") + ', "why")', "was never asserted"),
    "no check": (ASSERT, "    pass", "escaped: the contract passed"),
    "check that cannot fail": (ASSERT, ASSERT + " or True", "escaped: the contract passed"),
    "another violation": ("gain.too_small", "gain.other", "expected gain.other, but got gain.too_small"),
    "crash": (ASSERT, "    1 / 0", "error: ZeroDivisionError"),
    "no control": ("@pytest.mark.control", "# ", "has no control"),
    "no marker": ("@pytest.mark.", "# ", "task-gain: required, but no such contract was collected"),
    "unknown cohort": ('cohorts["task"]', 'cohorts["taks"]', 'did you mean "task"?'),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_spoilt_contract_holds_the_adapter_back(project, gate, edit):
    old, new, reason = EDITS[edit]
    project.edit(GAIN, old, new)
    outcome = gate()
    assert outcome.decision == "HOLD"
    assert reason in outcome.reasons


@pytest.mark.parametrize(
    ("arguments", "paths"),
    [
        (["-k", "candidate"], ["contracts"]),
        (["-k", "not safety"], ["contracts"]),
        (["--deselect", f"{GAIN}::test_task_improves[control-ZeroedAdapter]"], ["contracts"]),
        ([], [GAIN]),
        ([], [f"{GAIN}::test_task_improves[candidate]", "contracts/test_regression.py"]),
        (["-k", "nothing"], ["contracts"]),
    ],
)
def test_a_deselected_item_holds_it_back(gate, arguments, paths):
    assert gate(*arguments, paths=paths).decision == "HOLD"


def test_half_of_a_contract_in_a_file_left_out_holds_it_back(project, gate):
    project.write("contracts/test_more.py", (project.root / GAIN).read_text())
    assert "test_more.py::test_task_improves" in gate("--ignore", "contracts/test_more.py").reasons


def test_rerunning_only_the_last_failure_holds_it_back(project, gate):
    project.edit(GAIN, "0.10", "0.99")
    assert gate().decision == "REJECT"
    project.edit(GAIN, "0.99", "0.100")
    assert gate("--lf").decision == "HOLD"


def test_a_missing_contract_holds_it_back(project, gate):
    project.recipe["gate"]["require"].append("clean-load")
    assert "clean-load: required, but no such contract was collected" in gate().reasons


def test_a_cohort_that_nothing_judges_holds_it_back(project, gate):
    project.recipe["cohorts"]["extra"] = project.recipe["cohorts"]["language"]
    project.edit("contracts/test_regression.py", 'name != "task"', 'name not in ("task", "extra")')
    assert 'no contract judged the cohort "extra"' in gate().reasons


def test_a_roster_without_regression_holds_it_back(project, gate):
    project.use("task-gain")
    assert "no contract judged the candidate's regression" in gate().reasons


def test_a_killed_worker_is_an_error(project, gate):
    project.edit(
        "training/sft.py", "    return SFT", "    __import__('os').kill(__import__('os').getpid(), 9)\n    return SFT"
    )
    outcome = gate()
    assert outcome.statuses("task-gain") == ["error"]
    assert "killed by SIGKILL" in outcome.reasons


def test_a_killed_xdist_worker_is_an_error(project):
    project.edit(GAIN, ASSERT, "    __import__('os')._exit(1)")
    outcome = project.gate("-n", "2", "-k", "candidate")
    assert (outcome.code, outcome.decision) == (1, "HOLD")
    assert "crashed" in outcome.reasons


def test_nan_scores_are_no_evidence(project, gate):
    project.write("scorers.py", "def is_one_word(example, completion):\n    return float('nan')\n")
    assert "evidence.not_finite" in gate().reasons


def test_an_adapter_with_a_nan_is_rejected(project, gate):
    project.recipe["adapter"] = {"path": "theirs"}
    project.overwrite_tensors(project.copy_of_the_candidate("theirs"), "layers.0.mlp.up_proj.lora_B", b"\xff")
    outcome = gate("-k", "candidate")
    assert outcome.decision == "REJECT"
    assert "evidence.not_finite" in outcome.reasons


def test_an_empty_cohort_is_refused(project, gate):
    project.write("safety.jsonl", "\n")
    outcome = gate()
    assert (outcome.code, outcome.receipt) == (4, None)
    assert "cohorts.safety.data" in outcome.text


def test_too_few_rows_say_how_many_would_decide(project, gate):
    project.write_rows("format.jsonl", tiny.rows("copy", 400, 5))
    outcome = gate()
    assert outcome.decision == "HOLD"
    assert "rows like these would decide it" in outcome.reasons


def test_changed_training_rows_are_trained_on(project, gate):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    assert gate("-k", "candidate").decision == "REJECT"


def test_changed_cohort_rows_are_scored(project, gate):
    project.write_rows("task.jsonl", [row | {"completion": "w1"} for row in tiny.rows("sort", 400, 64)])
    assert gate("-k", "candidate").decision == "REJECT"


def test_a_changed_trainer_is_trained_with(project, gate):
    project.edit("training/sft.py", "SFTConfig(**setup.training)", 'SFTConfig(**setup.training | {"learning_rate": 0})')
    assert gate("-k", "candidate").decision == "REJECT"


def test_a_changed_adapter_is_judged_again(project, gate):
    project.recipe["adapter"] = {"path": "theirs"}
    adapter = project.copy_of_the_candidate("theirs")
    assert project.gate().decision == "PROMOTE"
    project.overwrite_tensors(adapter, "lora_B", b"\0")
    assert gate("-k", "candidate").decision == "REJECT"


def test_the_gpu_gate_without_a_gpu_says_so_in_one_line(gate):
    outcome = gate("-m", "gpu")
    assert (outcome.code, outcome.receipt) == (4, None)
    assert sum("needs a CUDA GPU" in line for line in outcome.text.splitlines()) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"task-gain"', '"task-gian"', 'neither [gate] require nor [gate.waive]; did you mean "task-gain"?'),
        ("def test", "@pytest.mark.xfail\ndef test", "xfail would hide"),
        ("(cohorts)", "(cohorts, subtests)", "subtests would hide"),
        ("ZeroedAdapter()", "ZeroedAdapter", "a fault is an instance"),
        (', violates="gain.too_small"', "", "a control takes a fault and a code"),
        ('@pytest.mark.contract("task-gain")', "", "a control but no contract"),
    ],
)
def test_a_marker_that_could_mislead_is_a_usage_error(project, gate, old, new, message):
    project.edit(GAIN, old, new)
    outcome = gate()
    assert outcome.code == 4
    assert message in outcome.text
