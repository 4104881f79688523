"""The GitHub Action and the workflow."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_qlora.drafting.files import workflow_files
from tests.support.project import REPOSITORY

WORKFLOW_PATH = Path(".github/workflows/qlora.yml")
WORKFLOW = workflow_files()[str(WORKFLOW_PATH)].decode()
ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on the PATH")
def test_actionlint_accepts_the_workflow_and_the_action(tmp_path):
    """actionlint reads only an action's metadata, so it also gets the action's steps wrapped in a workflow."""
    (tmp_path / ".git").mkdir()
    (tmp_path / WORKFLOW_PATH.parent).mkdir(parents=True)
    shutil.copy(REPOSITORY / "action.yml", tmp_path)
    (tmp_path / WORKFLOW_PATH).write_text(WORKFLOW)
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    steps = [*ACTION["runs"]["steps"], {"uses": "./", "with": {"project": "tunes/a"}}]
    both = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": {"runs-on": "ubuntu-latest", "steps": steps}}}
    (tmp_path / WORKFLOW_PATH.with_name("action.yml")).write_text(yaml.safe_dump(both))
    done = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_no_input_is_pasted_into_a_script():
    steps = [*ACTION["runs"]["steps"], *yaml.safe_load(WORKFLOW)["jobs"]["gate"]["steps"]]
    assert not [step for step in steps if "${{" in step.get("run", "")]


def test_the_key_reaches_one_step_which_runs_only_after_promote_and_never_for_a_pull_request():
    for steps in (ACTION["runs"]["steps"], yaml.safe_load(WORKFLOW)["jobs"]["gate"]["steps"]):
        [signing] = [step for step in steps if "QLORA_SIGNING_KEY" in step.get("env", {})]
        assert "pull_request" in signing["if"]
        assert not re.search(r"always\(|cancelled\(|failure\(", signing["if"])
        assert "python -E -P -m pytest_qlora.cli sign" in signing["run"]


@pytest.mark.thorough
def test_the_actions_scripts_gate_and_sign_without_running_the_projects_modules(project, qlora):
    assert project.gate().decision == "PROMOTE"
    assert qlora("keygen").code == 0
    given = {"CONTRACTS": "contracts", "ADAPTER": "", "QLORA_SIGNING_KEY": Path("qlora.key").read_text()}
    given |= {"GITHUB_OUTPUT": "outputs", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def run(name, **more):
        [script] = [step["run"] for step in ACTION["runs"]["steps"] if step["name"].startswith(name)]
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=os.environ | given | more, check=True)

    run("Run the gate")
    for module in ("json", "pytest_qlora", "sitecustomize", "typer"):
        Path(f"{module}.py").write_text("open('ran', 'w')")
    for step in ("Sign", "Verify"):
        run(step, PYTHONPATH=".", QLORA_CACHE_DIR="unshared")  # The shared cache is in use, and cannot be pruned.
    assert not Path("ran").exists()
    assert Path("outputs").read_text() == "decision=PROMOTE\n"
    assert qlora("verify", "--key", "qlora.pub").code == 0
