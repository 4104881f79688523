import json
import shutil
import textwrap

import pytest

from pytest_qlora import checks
from pytest_qlora.measure import data, runs


class Bench:
    """A project in which to plant a fault, and the shipped contracts' verdicts on it without their controls."""

    def __init__(self, project):
        self.project, self.recipe = project, project.recipe

    def trainer(self, *, on="classic", before="", after=""):
        """A shipped trainer, with statements that run before it is built from `setup` and after."""
        body = (
            f"{textwrap.dedent(before)}\ntrainer = {on}.build_trainer(setup)\n{textwrap.dedent(after)}\nreturn trainer"
        )
        head = f"import dataclasses, torch, transformers\nimport {on}\n\ndef build(setup):\n"
        self.project.write("training/own.py", head + textwrap.indent(body, "    "))
        self.recipe["trainer"]["build"] = "training/own.py:build"

    def base(self):
        """A copy of the base that is this test's to change."""
        folder = shutil.copytree(self.recipe["base"]["model"], self.project.root / "base")
        self.recipe["base"]["model"] = "base"
        return folder

    def template(self, text):
        self.project.write("template.jinja", text)
        self.recipe["training"]["chat_template_path"] = "template.jinja"

    @staticmethod
    def update(file, **changes):
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    def data(self):
        audit = data.data_audit(self.project.lab())
        return checks.data_is_sound(audit, truncated=0.05, duplicates=0, conflicts=0, leaked=0)

    def masks(self):
        return checks.supervises_answers(data.label_masks(self.project.lab()), rows_lost=0.05)

    def health(self):
        return checks.trains_healthily(runs.run_history(self.project.lab()), validation_rise=0.10, slowdown=2)

    def resume(self):
        return checks.resumes_faithfully(runs.resumption(self.project.lab()), within=0.02)


@pytest.fixture
def bench(project):
    return Bench(project)


def codes(verdict):
    return {violation.code for violation in verdict.violations}


def warned(verdict):
    return {warning.code for warning in verdict.warnings}
