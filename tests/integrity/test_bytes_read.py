"""Evidence must come from the bytes that it names, and a receipt must pin every file that affected its decision."""

import json
import os
import shutil

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import tiny

GAIN = "contracts/test_task_gain.py"
WEIGHTS = "adapter_model.safetensors"


def rewrite(file, old, new):
    """Edit a file but keep its size and modification time, which is all that Python checks before using a .pyc."""
    before = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def given(project):
    """A finished adapter in `out`, and task rows that no other test has cached."""
    project.copy_of_the_candidate("out")
    project.recipe["adapter"] = {"path": "out"}
    project.write_rows("task.jsonl", tiny.rows("sort", 380, 61))
    return project.root / "out"


@pytest.mark.parametrize("put_back", [False, True])
def test_weights_that_change_after_hashing_leave_no_evidence(project, given, put_back):
    good = (given / WEIGHTS).read_bytes()
    project.overwrite_tensors(given, "layers.0.self_attn.q_proj.lora_B", b"\x01" if put_back else b"\x02")
    hashed, lab = (given / WEIGHTS).read_bytes(), project.lab()
    candidate(lab)
    for content in [good, hashed][: 1 + put_back]:
        (given / WEIGHTS).write_bytes(content)
    with pytest.raises(BadInput, match=f"{WEIGHTS} changed during the run"):
        Cohorts(lab)["task"]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json", "new.py"])
def test_a_base_that_changes_is_noticed_in_the_run_and_after_it(project, given, qlora, file):
    base = shutil.copytree(project.recipe["base"]["model"], project.root / "base")
    project.recipe["base"]["model"] = "base"
    assert project.gate().decision == "PROMOTE"
    assert "and the base as judged" in qlora("verify").text
    lab = project.lab()
    (base / file).write_bytes((base / file).read_bytes()[:-1] + b"\t" if (base / file).exists() else b"")
    assert lab.changed_files() == [str(base / file)]
    assert qlora("promote", "--json").codes == {"file.changed"}
    shutil.rmtree(base)
    assert "not rehashed: the base" in qlora("verify").text


@pytest.mark.parametrize("file", ["task.jsonl", "scorers.py", "qlora.toml", GAIN])
def test_editing_an_input_during_the_run_prevents_promotion(project, file):
    edit = f"import os; os.system('echo >> {file}')"
    project.write("conftest.py", f"def pytest_runtest_call(item):\n    if 'format' in item.name: {edit}\n")
    outcome = project.gate()
    assert outcome.decision == "HOLD"
    assert f"{file} changed during the run" in outcome.reasons


HELPERS = {
    "conftest.py": "import sys\nsys.path.insert(0, 'src')\n",
    "src/limits.py": "GAIN = 0.10\n",
    "src/by_name.py": "import json\nRULES = json.load(open('rules.json'))\n",
    "rules.json": "[]",
}


@pytest.fixture
def helped(project):
    (project.root / "src").mkdir()
    for name, text in HELPERS.items():
        project.write(name, text)
    project.edit("scorers.py", "def is_one_word", "__import__('by_' + 'name')\ndef is_one_word")
    project.edit(GAIN, "0.10", "__import__('limits').GAIN")


@pytest.mark.usefixtures("helped")
@pytest.mark.parametrize("options", [(), pytest.param(("-n", "2"), marks=pytest.mark.thorough)])
def test_every_file_that_the_projects_code_read_is_pinned(project, qlora, options):
    (project.root / "unread.py").touch()
    inputs = project.gate(*options).receipt["predicate"]["inputs"]
    assert HELPERS.keys() <= inputs.keys()
    assert not [name for name in inputs if "unread" in name or "elsewhere" in name or name.startswith("..")]
    for name, text in HELPERS.items():
        project.write(name, text + " ")
        assert qlora("promote", "--json").codes == {"file.changed"}
        project.write(name, text)
    assert qlora("promote").code == 0


@pytest.mark.usefixtures("helped")
def test_a_limit_is_read_from_its_source_and_never_from_a_stale_compiled_copy(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    assert project.gate().decision == "PROMOTE"
    assert list(project.root.glob("src/__pycache__/limits*"))
    rewrite(project.root / "src/limits.py", "0.10", "0.99")
    assert project.gate().decision != "PROMOTE"


READS = {
    "src/hyper.py": ("RATE = {}", "import sys; sys.path.insert(0, 'src'); from hyper import RATE"),
    "rate.json": ("{}", "import json, pathlib; RATE = json.loads(pathlib.Path('rate.json').read_text())"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", READS)
def test_a_file_that_the_trainer_reads_is_part_of_the_candidates_identity(project, name):
    text, reading = READS[name]
    (project.root / "src").mkdir()
    project.recipe["training"]["max_steps"] = 2
    project.edit("training/sft.py", "def build_trainer", f"{reading}\nopen('log', 'a').write('x')\ndef build_trainer")
    project.edit("training/sft.py", "**setup.training", "**setup.training | {'learning_rate': RATE}")
    found = []
    for rate in (0.01, 0.02, 0.01):
        project.write(name, text.format(rate))
        found.append(candidate(lab := project.lab()))
        assert name in lab.inputs
        assert "log" not in lab.inputs
    assert found[0].files[WEIGHTS] != found[1].files[WEIGHTS]
    assert found[0].path == found[2].path


@pytest.mark.thorough
def test_without_a_template_pairs_and_conversations_are_two_candidates(project):
    base = shutil.copytree(project.recipe["base"]["model"], project.root / "base")
    (base / "chat_template.jinja").unlink()
    project.recipe["base"]["model"], project.recipe["training"]["max_steps"] = "base", 2
    rows = tiny.rows("sort", 0, 16)
    project.write_rows("train.jsonl", rows)
    first = project.candidate()
    turns = (
        [{"role": r, "content": text} for r, text in zip(("user", "assistant"), row.values(), strict=True)]
        for row in rows
    )
    project.write_rows("train.jsonl", [{"messages": messages} for messages in turns])
    assert project.candidate().files[WEIGHTS] != first.files[WEIGHTS]


@pytest.mark.parametrize(
    ("change", "refused"),
    [("rope_parameters = {'rope_type': 'linear', 'factor': 4.0}", True), ("use_cache = False", False)],
)
def test_a_trainer_may_not_change_what_the_base_computes(project, change, refused):
    project.recipe["training"]["max_steps"] = 1
    project.edit("training/sft.py", "    return SFT", f"    setup.model.config.{change}\n    return SFT")
    if refused:
        with pytest.raises(BadInput, match="changes the base's rope_parameters"):
            project.candidate()
    else:
        assert project.candidate().path.is_dir()


def test_the_receipt_rewrites_paths_and_no_other_text(project):
    texts = {"pattern": r"^(/api/v1/)?w\d+$", "system": "/no_think see https://a.b/c?d=e " + "/tmp/w1 " * 40}
    project.recipe["cohorts"]["safety"] |= texts | {"scorer": "regex", "data": str(project.root / "safety.jsonl")}
    recipe = project.gate("-k", "candidate").receipt["predicate"]["recipe"]
    assert (texts | {"data": "safety.jsonl"}).items() <= recipe["cohorts"]["safety"].items()
    assert not recipe["base"]["model"].startswith("/")


ENDINGS = {
    "conftest fails": (lambda project: project.write("conftest.py", "import not_installed"), ()),
    "unknown option": (lambda project: None, ("--no-such-option",)),
    "no such path": (lambda project: None, ("absent.py",)),
    "a hook fails": (lambda project: project.write("conftest.py", "def pytest_configure(): 1 / 0"), ()),
    "its receipt goes elsewhere": (lambda project: None, ("--qlora-receipt=other.json", "-k", "candidate")),
}


@pytest.mark.parametrize("gating", [("--qlora-gate",), ()])
@pytest.mark.parametrize("ending", ENDINGS)
def test_however_a_run_ends_an_older_receipt_is_promoted_only_when_named(project, qlora, ending, gating):
    assert project.gate().decision == "PROMOTE"
    (earlier,) = project.root.glob("qlora-out/receipts/*.json")
    prepare, options = ENDINGS[ending]
    prepare(project)
    project.run(*gating, *options)
    refused = qlora("promote")
    assert (refused.code, "last run" in refused.text) == (2, True)
    assert qlora("promote", earlier).code == 0


@pytest.mark.parametrize("options", [("--collect-only",), ("--help",), ("--markers",)])
def test_a_run_that_only_lists_leaves_the_receipt(project, options):
    assert project.gate().decision == "PROMOTE"
    assert project.run(*options).decision == "PROMOTE"


def test_a_control_that_did_not_apply_does_not_count(project, given, qlora):
    del project.recipe["data"]
    project.edit(GAIN, '@pytest.mark.control(faults.ZeroedAdapter(), violates="gain.too_small")\n', "")
    outcome = project.gate()
    assert outcome.decision == "HOLD"
    assert "has no control that applies (the recipe has no [data]" in outcome.reasons
    assert json.loads(qlora("verify", "--json").text)["violations"] == []


@pytest.mark.parametrize(("contract", "table"), [("human-review", "review"), ("judge", "judge")])
def test_a_required_contract_does_not_vanish_with_its_table(project, contract, table):
    project.use("task-gain", "regression", contract)
    outcome = project.gate()
    assert outcome.decision == "HOLD"
    assert f"the recipe has no [{table}]" in outcome.reasons
    # Older releases wrote the marker without `needs`.
    project.edit(f"contracts/test_{contract.replace('-', '_')}.py", f', needs="{table}"', "")
    outcome = project.gate()
    assert outcome.decision == "PROMOTE"
    assert f"the recipe has no [{table}]" in " ".join(outcome.receipt["predicate"]["unverified"])
