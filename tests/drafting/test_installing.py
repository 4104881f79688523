"""The package away from the checkout, its schema, and how little `--help` loads."""

import json
import os
import re
import subprocess
import sys
import tomllib

import jsonschema
import pytest

from pytest_qlora.core.files import folder_digests
from tests.support.project import REPOSITORY

SCHEMA = REPOSITORY / "pytest_qlora/qlora.schema.json"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_packaged_schema_is_current(qlora):
    assert qlora("schema").text == SCHEMA.read_text(), "run `qlora schema > pytest_qlora/qlora.schema.json`"


def test_the_schema_takes_our_recipes_and_refuses_a_typo():
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    validator.check_schema(validator.schema)
    for file in [REPOSITORY / "qlora.toml", *REPOSITORY.glob("examples/*/*.toml")]:
        validator.validate(tomllib.loads(file.read_text()))
    assert not validator.is_valid({"base": {"model": "m", "revison": "r"}})
    assert not validator.is_valid({"base": {"model": "m"}, "probe": {"steps": 0}})


def test_help_loads_nothing_heavy():
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); from pytest_qlora.cli import main; main()"
    )
    words = set(run(sys.executable, "-c", script, "--help", cwd=REPOSITORY).split())
    assert {"init", "typer"} <= words
    assert not words & {"torch", "transformers", "numpy", "scipy", "huggingface_hub", "pytest", "jinja2", "pydantic"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed(source, tmp_path, qlora):
    pytest.importorskip("hatchling")
    if source == "git" and not (REPOSITORY / ".git").exists():
        pytest.skip("this copy is no git repository")
    pip, alone = [sys.executable, "-m", "pip"], ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    requirement = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", *alone, "--wheel-dir", tmp_path, REPOSITORY)
        (requirement,) = tmp_path.glob("*.whl")
    site, project = tmp_path / "site", tmp_path / "project"
    run(*pip, "install", *alone, "--target", site, requirement)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info" and path.name != "bin"] == [
        "pytest_qlora"
    ]
    assert all((site / "pytest_qlora" / name).is_file() for name in ("py.typed", SCHEMA.name))

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert str(site) in run(sys.executable, "-c", "import pytest_qlora; print(pytest_qlora.__file__)", **outside)
    run(site / "bin/qlora", "init", project, "--workflow", **outside)
    assert str(requirement) in (project / "requirements.txt").read_text()
    assert qlora("init", tmp_path / "from-checkout", "--workflow").code == 0
    assert folder_digests(project).keys() == folder_digests(tmp_path / "from-checkout").keys()


def test_the_docs_show_the_examples_as_they_are():
    shown = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-contracts.md").read_text(), re.DOTALL)
    sources = [file.read_text() for file in (REPOSITORY / "examples/own_contracts").rglob("*.py")]
    assert len(shown) == len(sources) == 5
    assert all(any(block in source for source in sources) for block in shown)
