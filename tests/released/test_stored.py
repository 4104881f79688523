"""What users stored with a released format still opens whole. The files under `format-1` are never regenerated."""

import gzip
import json
import shutil
from pathlib import Path

from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.data.adapter_files import MANIFEST
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.releases import Releases
from pytest_qlora.gate.verification import verify
from pytest_qlora.report import html, markdown
from pytest_qlora.subjects.package.evidence import Manifest

STORED = Path(__file__).with_name("format-1")


def test_a_receipt_verifies_and_renders(tmp_path):
    (tmp_path / "receipt.json").write_bytes(gzip.decompress((STORED / "receipt.json.gz").read_bytes()))
    found = verify(read_document(tmp_path), files=False)
    assert (found.violations, found.decision, found.audit.attested) == ([], "PROMOTE", [])
    assert found.audit.recomputed == sum(len(result.judgements) for result in found.receipt.predicate.results) > 40
    assert "PROMOTE" in html.page(found.receipt)
    assert "PROMOTE" in markdown.model_card(found.receipt)


def test_a_recipe_keeps_every_key():
    tables = read_tables(STORED / "recipe.toml")
    assert parse_recipe(tables, STORED / "recipe.toml").model_dump(exclude_unset=True) == tables


def test_a_manifest_keeps_every_field():
    stored = json.loads((STORED / MANIFEST).read_bytes())
    assert Manifest.model_validate(stored).model_dump(mode="json", exclude_unset=True) == stored


def test_a_history_keeps_its_moves(tmp_path):
    shutil.copy(STORED / "history.json", tmp_path)
    (tmp_path / "current").symlink_to("v1")
    releases = Releases(tmp_path)
    assert ([move.version for move in releases.moves()], releases.next_version()) == (["v1"], "v2")
