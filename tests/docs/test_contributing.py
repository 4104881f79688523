"""The contract that CONTRIBUTING.md builds must work when its blocks are added to a copy of the source."""

import re
import shutil
import sys

import pytest

from tests.docs import pages
from tests.support.project import REPOSITORY

FOLDERS = ("pytest_qlora", "contracts")


def add_the_blocks(source):
    """Append each Python block to the file that its first line names, and return the names."""
    blocks = [text.split("\n", 1) for language, text in pages.blocks("CONTRIBUTING.md") if language == "python"]
    names = [first_line.removeprefix("# ") for first_line, _ in blocks]
    for name, (_, code) in zip(names, blocks, strict=True):
        with (source / name).open("a") as file:
            file.write(code)
    return names


@pytest.mark.thorough
def test_the_worked_contract_is_added_judged_and_verified(project, tmp_path_factory, monkeypatch):
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(REPOSITORY / folder, source / folder)
    shutil.copy(REPOSITORY / "qlora.toml", source)
    touched = add_the_blocks(source)
    assert [name for name in touched if not name.startswith("pytest_qlora/subjects/adapter_files/")] == [
        "contracts/test_adapter_size.py"
    ]

    project.recipe["adapter"] = {"path": project.copy_of_the_candidate("adapter").name}
    project.use("adapter-files")
    project.save()
    monkeypatch.setenv("PYTHONPATH", str(source))

    def run(*command):
        result = project.pytester.run(sys.executable, "-m", *command)
        assert result.ret == 0, result.outlines + result.errlines
        return result.stdout.str()

    assert "now requires adapter-size" in run("pytest_qlora.cli", "add", "adapter-size")
    printed = run("pytest", "contracts/test_adapter_size.py")
    assert re.search(r"held +adapter-size: 0 B .*\n +caught SavedEmbeddings: adapter.oversized", printed), printed
    assert "VERIFIED" in run("pytest_qlora.cli", "verify")
