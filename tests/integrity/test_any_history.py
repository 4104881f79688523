"""After any history of edits, interruptions and damage, the gate must decide as a fresh run on the same files would."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from tests.support import tiny

WEIGHTS = "out/adapter_model.safetensors"
CONFTEST = """
import os, pathlib, shutil
count = 0

def pytest_runtest_call():
    global count
    count += 1
    # The accident is read from a hidden file, so that it does not count as one of the project's inputs.
    when, what = pathlib.Path(".accident").read_text().split(" ", 1)
    if count == int(when):
        exec(what)
"""
ACCIDENTS = [
    "raise KeyboardInterrupt",
    f"shutil.copyfile('.dead', '{WEIGHTS}')",
    f"shutil.copyfile('.good', '{WEIGHTS}')",
    "shutil.rmtree('.qlora_cache/folders', ignore_errors=True)",
]


def versions_of(project):
    """Return the contents that each file may have. The first of each is the healthy one."""
    shutil.copyfile(project.copy_of_the_candidate("out") / Path(WEIGHTS).name, ".good")
    project.overwrite_tensors(project.root / "out", "lora_B", b"\0")
    shutil.copyfile(WEIGHTS, ".dead")
    rows = Path("task.jsonl").read_bytes()
    return {
        WEIGHTS: [Path(".good").read_bytes(), Path(".dead").read_bytes()],
        "task.jsonl": [rows, rows.replace(b'"low"', b'"w1"').replace(b'"high"', b'"w2"')],
        "helper.py": [b"def same(a, b): return a == b", b"def same(a, b): return a is b"],
        "limits.py": [b"GAIN = 0.10", b"GAIN = 0.99"],
        "conftest.py": [CONFTEST.encode(), b"import not_installed"],
    }


@pytest.mark.thorough
def test_a_promotion_is_always_what_a_fresh_run_gives(project, qlora, monkeypatch):
    versions = versions_of(project)
    monkeypatch.delenv("QLORA_CACHE_DIR")
    project.write_rows("safety.jsonl", tiny.rows("copy", 300, 64))
    project.write("scorers.py", "from helper import same\ndef score(row, said): return same(row['reference'], said)")
    project.edit("contracts/test_task_gain.py", "0.10", "__import__('limits').GAIN")
    project.recipe["adapter"] = {"path": "out"}
    project.recipe["cohorts"] = {
        "task": {"data": "task.jsonl", "scorer": "scorers.py:score", "max_new_tokens": 3},
        "safety": {"data": "safety.jsonl", "max_new_tokens": 3},
    }
    derived, fresh, shipped = [Path(".qlora_cache"), Path("qlora-out")], {}, []

    def gate(accident="0 pass"):
        Path(".accident").write_text(accident)
        return project.gate(no_reraise_ctrlc=True).decision

    def fresh_decision():
        if (present := tuple(Path(name).read_bytes() for name in versions)) not in fresh:
            aside = [folder.rename(f".aside{folder}") for folder in derived if folder.exists()]
            fresh[present] = gate()
            for folder in derived:
                shutil.rmtree(folder, ignore_errors=True)
            for folder in aside:
                folder.rename(folder.name.removeprefix(".aside"))
        return fresh[present]

    class History(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            shutil.rmtree("qlora-out", ignore_errors=True)
            self.mend()
            self.run()

        @rule()
        def mend(self):
            for name, contents in versions.items():
                Path(name).write_bytes(contents[0])

        @rule(name=st.sampled_from(list(versions)))
        def spoil(self, name):
            self.mend()
            before = os.stat(name)
            Path(name).write_bytes(versions[name][1])
            os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))

        @rule(
            where=st.sampled_from(["evidence", "folders", "rows", "bases"]), step=st.integers(1, 3), cut=st.booleans()
        )
        def damage(self, where, step, cut):
            for file in sorted(path for path in Path(".qlora_cache", where).rglob("*") if path.is_file())[::step]:
                content = file.read_bytes()
                file.write_bytes(content[: len(content) // 2] if cut else content[:-2] + b"7" + content[-1:])

        @rule(when=st.integers(1, 4), accident=st.sampled_from(ACCIDENTS), cold=st.booleans())
        def meet_an_accident(self, when, accident, cold):
            shutil.rmtree(".qlora_cache/evidence" if cold else "none", ignore_errors=True)
            if gate(f"{when} {accident}") == "PROMOTE":
                assert fresh_decision() == "PROMOTE"

        @rule()
        def run(self):
            assert gate() == fresh_decision()

        def teardown(self):
            self.promote()
            self.run()

        @rule()
        def promote(self):
            if qlora("promote").code == 0:
                shipped.append(Path("qlora-out/releases/current", Path(WEIGHTS).name).read_bytes())
                assert (fresh_decision(), shipped[-1]) == ("PROMOTE", Path(WEIGHTS).read_bytes())

    examples = int(os.environ.get("QLORA_HISTORIES", 8))
    quick = settings(
        max_examples=examples, stateful_step_count=8, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(History, settings=quick)
    assert shipped
    assert {"PROMOTE", "REJECT"} <= set(fresh.values())
