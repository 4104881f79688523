"""The page that `qlora plan --html` writes, tested in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from pytest_qlora.core.units import GiB
from tests.subjects.plan.conftest import SMALL

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
USE_THE_CONTROLS = """<script>
const seen = [];
for (const [id, value] of [["card", "T4"], ["rows", "4"], ["length", "512"], ["rank", "64"], [null]]) {
  const row = document.querySelector("#by-rows .chosen"), left = element => element.getBoundingClientRect().left;
  const end = [...row.querySelectorAll("b")].at(-1).getBoundingClientRect().right, start = left(row.querySelector("b"));
  const share = (end - start) / (left(row.querySelector(".limit")) - start);
  seen.push([document.getElementById("answer").textContent, share]);
  if (id) {
    document.getElementById(id).value = value;
    document.getElementById(id).dispatchEvent(new Event("change"));
  }
}
document.title = JSON.stringify([document.querySelector("h1").textContent, seen]);
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
def test_the_page_in_a_browser(qlora, tmp_path):
    base = qlora.folder / "<img src=x> & co"
    base.mkdir()
    (base / "config.json").write_text(json.dumps(SMALL | {"max_position_embeddings": 1024}))
    few = ["--set", "training.max_length=1024", "--set", "training.gradient_accumulation_steps=1"]
    plan = qlora.json("plan", base.name, "--gpu", "L4", "--html", *few)
    page = qlora.folder / "qlora-plan.html"
    assert "http" not in page.read_text().replace("http-equiv", "")
    page.write_text(page.read_text() + USE_THE_CONTROLS)
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = subprocess.run([CHROMIUM, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    heading, seen = json.loads(html.unescape(re.search("<title>(.*)</title>", dom.stdout)[1]))
    assert heading == base.name
    sizes = [[float(size) for size in re.findall(r"([\d.]+) GiB", answer)] for answer, _ in seen]
    first, on_t4, more_rows, shorter, higher_rank = (needed for needed, _ in sizes)
    assert first == on_t4 == round(plan["needed_bytes"] / GiB, 2)
    assert more_rows > first
    assert shorter < more_rows
    assert higher_rank != shorter
    assert [share for _, share in seen] == pytest.approx([needed / card for needed, card in sizes], rel=0.02)
