"""What differs between machines and installs: memory limits, libraries' private names, and the Hub's folders."""

import re

import psutil
import pytest

from pytest_qlora.core.versions import TRIED, other_versions
from pytest_qlora.data.base_files import find_base
from pytest_qlora.lab.environment import host_memory
from tests.support.project import REPOSITORY


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/job/step", {"job/memory.max": "2048", "job/step/memory.max": "max"}, 2048),
        ("5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "1024", "other/memory.max": "1"}, 1024),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "512"}, 512),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63)}, None),
        ("0::/", {}, None),
    ],
)
def test_host_memory_is_the_lowest_limit_that_applies(tmp_path, groups, files, limit):
    for name, text in ({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == (limit or psutil.virtual_memory().total)


def test_the_pinned_versions_were_tried_and_have_every_private_name(monkeypatch):
    from pytest_qlora.lab.worker import private_names

    pinned = dict(re.findall(r"^([\w-]+)==(\d+\.\d+)", (REPOSITORY / "requirements.txt").read_text(), re.MULTILINE))
    assert all(pinned[library] in versions for library, versions in TRIED.items())
    assert (private_names.complaint(), other_versions()) == (None, "")

    monkeypatch.delattr("transformers.Trainer._prepare_inputs")
    assert re.search(r"Trainer._prepare_inputs, .* lacks; install transformers 5", private_names.complaint())
    monkeypatch.setitem(TRIED, "peft", ("0.1",))
    assert "has not been tried, and peft 0.1 has" in other_versions()


def test_every_private_name_that_a_worker_imports_is_listed():
    from pytest_qlora.lab.worker.private_names import NAMES

    listed = {part for module, names in NAMES.items() for part in re.findall(r"\w+", f"{module} {names}")}
    source = "".join(
        file.read_text()
        for file in (REPOSITORY / "pytest_qlora").rglob("*.py")
        if "worker" in str(file.relative_to(REPOSITORY))
    )
    reached = re.findall(rf"\b(?:{'|'.join(TRIED)})(?:\.\w+)+(?: import [\w, ]+)?", source)
    reached = [each for each in reached if "mkldnn" not in each]  # Only some builds have it, and it is tried first.
    private = {name for each in reached for name in re.findall(r"(?<!as )\b_[A-Za-z]\w*", each)}
    assert len(private) > 10
    assert private <= listed


def test_a_base_is_found_in_a_subfolder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--acme--many/snapshots" / ("a" * 40)
    (snapshot / "small/chat").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (snapshot / "small/chat" / name).write_text("{}")
    for model in ("acme/many", str(snapshot)):
        assert find_base(model, "a" * 40, tmp_path, subfolder="small/chat") == snapshot / "small/chat"
