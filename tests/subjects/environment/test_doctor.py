"""The environment contract and `qlora doctor`."""

import json

import pytest
from typer.testing import CliRunner

from pytest_qlora import checks
from pytest_qlora.cli import build_app
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.subjects.environment.measure import examine, read_lock
from tests.support.verdicts import violated_and_warned


def test_an_attention_back_end_that_does_not_run_and_an_old_card_are_named(project):
    project.recipe["base"]["attn_implementation"] = "flash_attention_2"
    lab = project.lab()
    installation = examine(lab.workers, lab.recipe, None)
    assert violated_and_warned(checks.can_train(installation))[0] == ["environment.attention"]
    for capability, refused in (((6, 0), False), ((5, 2), True)):
        old = installation.model_copy(
            update={"stack": installation.stack.model_copy(update={"capability": capability})}
        )
        assert ("environment.capability" in violated_and_warned(checks.can_train(old))[0]) is refused


def test_a_missing_card_and_kernels_from_the_hub_warn(project):
    workers = project.lab().workers  # These stay offline, and download no kernel.
    project.recipe["base"]["use_kernels"] = True
    project.recipe["target"] = {"gpu": "L4"}
    installation = examine(workers, parse_recipe(project.recipe, project.save()), None)
    assert violated_and_warned(checks.can_train(installation)) == (
        [],
        ["environment.no_cuda", "environment.hub_kernels"],
    )


@pytest.mark.parametrize(
    "text",
    [
        "# pinned\nHuggingFace_Hub[cli]==2.8.0 \\\n  --hash=sha256:00\nnumpy>=2\n",
        '[[package]]\nname = "huggingface-hub"\nversion = "2.8.0"\n',
        '[[packages]]\nname = "huggingface-hub"\nversion = "2.8.0"\n',
    ],
)
def test_lock_formats(tmp_path, text):
    (tmp_path / "lock").write_text(text)
    assert read_lock(tmp_path / "lock") == {"huggingface-hub": ["2.8.0"]}


def test_the_doctor_gives_the_fix(project):
    project.write("lock.txt", "peft==0.2.0\n")
    result = CliRunner().invoke(build_app(), ["doctor", "--lock", "lock.txt", "--json"])
    assert result.exit_code == 1
    assert "pip install peft==0.2.0" in json.loads(result.stdout)["violations"][0]["message"]
