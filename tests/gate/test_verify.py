"""`qlora verify`, on real receipts."""

import getpass
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_qlora import checks
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.receipt import SCHEMA_FILE, json_schema
from pytest_qlora.gate.recomputing import built_in
from pytest_qlora.gate.verification import verify
from tests.support.project import REPOSITORY
from tests.support.receipts import RECEIPT, change_a_byte, evidence, load, package, result, save


def test_the_published_schema_matches_the_models():
    assert json.loads(SCHEMA_FILE.read_text()) == json_schema()


def test_every_exported_check_is_known_as_built_in():
    assert all(built_in(name) for name in checks.__all__)


@pytest.mark.parametrize(("name", "decision"), [("promoted", "PROMOTE"), ("rejected", "REJECT")])
def test_an_unedited_receipt_verifies(finished, qlora, name, decision):
    finished(name)
    ran = qlora("verify", RECEIPT, "--json")
    assert (ran.code, ran.json["decision"], ran.json["violations"]) == (0, decision, [])
    assert ran.json["recomputed"] == sum(len(r["judgements"]) for r in load()["predicate"]["results"]) > 0
    assert (ran.json["attested"], ran.json["files"]["absent"]) == ([], [])
    assert f"VERIFIED: the decision is {decision}" in qlora("verify").text


def test_verify_needs_no_torch_and_no_files(finished, tmp_path):
    alone = shutil.copy(finished("promoted") / RECEIPT, tmp_path / "alone.json")
    script = "import sys; sys.modules['torch'] = None; from pytest_qlora.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "verify", alone], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "not found here: " in done.stdout


def _score(statement):
    pair = next(pair for pair in evidence(statement, "task-gain")["pairs"] if pair["adapter"]["score"] == 1)
    pair["adapter"]["score"] = 0.0


def _without_a_control(statement):
    statement["predicate"]["results"].remove(result(statement, "task-gain", "ZeroedAdapter"))


def _with_unjudged_evidence(statement):
    statement["predicate"]["evidence"]["more"] = {"kind": "dict", "source": "measured", "data": {}}


def _weights(statement):
    next(s for s in statement["subject"] if s["name"] == "candidate/adapter_model.safetensors")["digest"] = {
        "sha256": "0" * 64
    }


EDITS = {
    "decision": (lambda s: s["predicate"].update(decision="REJECT"), "decision.mismatch"),
    "score": (_score, "verdict.mismatch"),
    "limit": (lambda s: result(s, "task-gain")["judgements"][0]["limits"].update(by_at_least=0.01), "verdict.mismatch"),
    "figure": (lambda s: result(s, "task-gain")["judgements"][0]["figures"].update(delta=0.999), "verdict.mismatch"),
    "capacity": (lambda s: evidence(s, "memory-ledger").update(capacity_bytes=1), "results.status"),
    "shape of evidence": (lambda s: evidence(s, "task-gain").update(pairs=3), "evidence.unreadable"),
    "evidence taken out": (lambda s: s["predicate"]["evidence"].popitem(), "evidence.missing"),
    "evidence put in": (_with_unjudged_evidence, "evidence.unused"),
    "digest": (_weights, "subject.mismatch"),
    "base": (lambda s: s["predicate"]["base"].update(weights_fingerprint="0" * 64), "subject.mismatch"),
    "name that leaves the folder": (lambda s: s["subject"][0].update(name="candidate/../x"), "subject.mismatch"),
    "roster": (lambda s: s["predicate"]["required"].remove("clean-load"), "results.roster"),
    "control": (_without_a_control, "decision.mismatch"),
    "unknown status": (lambda s: result(s, "task-gain").update(status="fine"), "receipt.schema"),
    "missing field": (lambda s: s["predicate"].pop("problems"), "receipt.schema"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused_even_with_its_hashes_recomputed(finished, qlora, edit):
    finished("promoted")
    statement = load()
    EDITS[edit][0](statement)
    ran = qlora("verify", save(statement), "--json")
    assert ran.code == 1
    assert EDITS[edit][1] in ran.codes
    assert "receipt.checksum" not in ran.codes
    assert ran.json["decision"] != "PROMOTE"


def test_evidence_that_was_edited_no_longer_has_its_digest(finished, qlora):
    finished("promoted")
    _score(statement := load())
    assert {"evidence.digest", "receipt.checksum"} <= qlora("verify", save(statement, reseal=False), "--json").codes


def test_a_prediction_cannot_be_passed_off_as_measured(project, qlora):
    project.use("preflight")
    project.recipe["target"] = {"gpu": "T4"}
    statement = project.run().receipt
    for item in statement["predicate"]["evidence"].values():
        item["source"] = "measured"
    assert qlora("verify", save(statement), "--json").codes == {"evidence.source"}


def test_a_reject_edited_to_promote_is_still_a_reject(finished, qlora):
    finished("rejected")
    statement = load()
    statement["predicate"] |= {"decision": "PROMOTE", "reasons": []}
    for item in statement["predicate"]["results"]:
        if item["status"] in ("violated", "inconclusive"):
            item["status"] = "held"
            item["judgements"][0] |= {"status": "held", "violations": [], "doubt": None}
    ran = qlora("verify", save(statement), "--json")
    assert (ran.code, ran.json["decision"]) == (1, "REJECT")


def test_changed_files_are_refused(finished, qlora):
    root = finished("promoted")
    candidate = Path(load()["predicate"]["candidate_folder"])
    for file in (package() / "adapter_model.safetensors", candidate / "tokenizer.json", root / "task.jsonl"):
        before = file.read_bytes()
        change_a_byte(file)
        assert qlora("verify", "--json").codes == {"file.changed"}
        file.write_bytes(before)
    (package() / "additional_chat_templates").mkdir()
    (package() / "additional_chat_templates" / "tool_use.jinja").write_text("")
    (package() / "tokenizer.json").unlink()
    assert qlora("verify", "--json").codes == {"file.added", "file.missing"}


def test_a_receipt_is_not_compared_with_an_unrelated_project(finished, qlora, tmp_path):
    statement = load(finished("promoted") / RECEIPT)
    shutil.rmtree(finished("rejected") / "qlora-out")
    assert qlora("verify", save(statement, tmp_path / "theirs.json", reseal=False)).code == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[]", "no JSON object"),
        ('{"a": 1}', "not a receipt"),
        ('{"predicate": 1, "predicate": 2}', "occurs twice"),
        ('{"payload": 3}', "not base64"),
    ],
)
def test_a_file_that_is_not_a_receipt_is_bad_input(qlora, tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    for command in ("verify", "promote"):
        ran = qlora(command, tmp_path / "r.json")
        assert ran.code == 2
        assert cause in ran.text


def test_signatures(finished, qlora, monkeypatch):
    finished("other")
    assert [qlora("keygen", name).code for name in ("ours", "theirs", "ours")] == [0, 0, 2]
    assert Path("ours.key").stat().st_mode & 0o077 == 0
    assert qlora("verify", "--key", "ours.pub", "--json").codes == {"signature.missing"}
    assert qlora("sign", "--key", "ours.pub").code == qlora("verify", "--key", "ours.key").code == 2
    assert qlora("sign", "--key", "ours.key").code == 0
    for file in (RECEIPT, "qlora-out/receipt.dsse.json"):
        assert qlora("verify", file, "--key", "ours.pub").code == 0
        assert qlora("verify", file, "--key", "theirs.pub", "--json").codes == {"signature.invalid"}
    monkeypatch.setenv("QLORA_SIGNING_KEY", Path("theirs.key").read_text())
    assert qlora("sign").code == 0
    save(load(), reseal=False)  # Only its layout changes.
    assert [qlora("verify", "--key", key).code for key in ("ours.pub", "theirs.pub")] == [0, 0]
    save(load() | {"predicate": load()["predicate"] | {"decision": "HOLD"}})
    assert qlora("sign").code == 1


def _fields(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from _fields(item, (*path, key))


def test_any_one_altered_field_of_a_signed_receipt_is_refused(finished, qlora):
    finished("other")
    assert qlora("keygen").code == qlora("sign", "--key", "qlora.key").code == 0
    original = RECEIPT.read_text()
    by_shape = {}
    for path in _fields(json.loads(original)):  # Without this grouping, nearly every draw would be a row of a cohort.
        by_shape.setdefault(tuple(key for key in path if isinstance(key, str) and len(key) < 64), []).append(path)

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(
        st.sampled_from(list(by_shape.values())).flatmap(st.sampled_from),
        st.just(...) | st.none() | st.booleans() | st.integers() | st.floats(0, 1) | st.text(max_size=5) | st.just({}),
    )
    def altered(path, value):
        statement = parent = json.loads(original)
        for key in path[:-1]:
            parent = parent[key]
        if value is ...:
            del parent[path[-1]]
        else:
            parent[path[-1]] = "other" if json.dumps(value) == json.dumps(parent[path[-1]]) else value
        found = verify(read_document(save(statement, reseal=False)), key=Path("qlora.pub"))
        codes = {violation.code for violation in found.violations}
        assert "signature.other_receipt" in codes
        # This shows that the edit is refused even without a signature.
        assert codes & {"receipt.schema", "receipt.checksum"}
        assert found.decision != "PROMOTE"

    altered()


OWN = """
    @pytest.mark.control(faults.ZeroedAdapter(), violates="own.silent")
    def test_own(cohorts, candidate):
        best = max(cohorts["task"].pairs, key=lambda pair: pair.delta)
        assert checks.that([candidate.path, best], holds=best.delta > 0, code="own.silent", claim="one row gains")
    """


@pytest.mark.thorough
def test_a_users_check_is_attested_and_leaks_no_path_or_secret(project, qlora):
    project.add_contract("own", OWN)
    project.recipe["training"]["run_name"] = "https://me:hf_secret@example.invalid/run?key=hf_secret"
    outcome = project.gate()
    ran = qlora("verify", "--json")
    assert (ran.code, ran.json["decision"]) == (0, "PROMOTE")
    assert [item.partition("[")[2] for item in ran.json["attested"]] == ["candidate]", "control-ZeroedAdapter]"]
    text = json.dumps(outcome.receipt)
    assert not [leak for leak in ("hf_secret", str(project.root.parent), f"-of-{getpass.getuser()}") if leak in text]


@pytest.mark.thorough
def test_examples_can_be_left_out(project, qlora):
    project.use("task-gain", "regression", "clean-load")
    project.add_contract("own", OWN)
    project.recipe["receipt"] = {"examples": False}
    project.edit("contracts/test_task_gain.py", "0.10", "0.99")
    outcome = project.gate()
    assert "gain.too_small" in outcome.reasons
    ran = qlora("verify", "--json")
    assert (ran.code, ran.json["decision"], len(ran.json["attested"])) == (0, "REJECT", 2)
    written = "".join(file.read_text() for file in RECEIPT.parent.glob("re*.*"))
    assert "[withheld 1]" in written
    assert not [
        word for word in ("sort w", "copy w", '"low"', '"high"', '"w1') if word in written.replace('"low":', "")
    ]
    assert all(len(row["judged"]["tokens"]) == 1 for row in outcome.evidence("CleanLoad")[0]["replayed"])


@pytest.mark.slow
def test_every_shipped_contract_is_recomputed_with_and_without_examples(project, qlora):
    """Whatever a contract's verdict is on the tiny model, it must be recomputable from the stored evidence."""
    shipped = (
        file.stem.removeprefix("test_").replace("_", "-") for file in (REPOSITORY / "contracts").glob("test_*.py")
    )
    project.use(*(name for name in shipped if name not in ("judge", "human-review", "rank-frontier", "clean-load")))
    for examples in (True, False):
        project.recipe["receipt"] = {"examples": examples}
        outcome = project.gate()
        assert "ERROR: cannot" not in outcome.text
        ran = qlora("verify", "--json")
        assert (ran.json["violations"], ran.json["decision"]) == ([], outcome.decision)
        assert str(project.root.parent) not in RECEIPT.read_text()
        if examples:
            assert ran.json["attested"] == []
    assert not re.findall(r".{40}\bw\d+ w\d+", RECEIPT.read_text())
