"""The GitHub Action and the workflow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pytest_qlora.cli._init.files import workflow_files
from tests.support.project import REPOSITORY

WORKFLOW_PATH = Path(".github/workflows/qlora.yml")
WORKFLOW = workflow_files()[str(WORKFLOW_PATH)].decode()
ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on the PATH")
def test_actionlint_accepts_the_workflow_and_the_action(tmp_path):
    """It reads only an action's metadata, so the action's steps are also given to it as a workflow's."""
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


@pytest.mark.slow
def test_the_actions_scripts_gate_and_sign(project, qlora):
    assert project.gate().decision == "PROMOTE"
    assert qlora("keygen").code == 0
    given = {"CONTRACTS": "contracts", "ADAPTER": "", "QLORA_SIGNING_KEY": Path("qlora.key").read_text()}
    given |= {"GITHUB_OUTPUT": "outputs", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    scripts = {step["name"]: step.get("run", "") for step in ACTION["runs"]["steps"]}
    subprocess.run(["bash", "-eo", "pipefail", "-c", scripts["Run the gate"]], env=os.environ | given, check=True)
    given["QLORA_CACHE_DIR"] = "unshared"  # Other tests may be using the shared one, which then cannot be pruned.
    script = scripts["Verify and sign the receipt"]
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], env=os.environ | given, check=True)
    assert Path("outputs").read_text() == "decision=PROMOTE\n"
    assert qlora("verify", "--key", "qlora.pub").code == 0
