import json
import struct
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_qlora import cli
from pytest_qlora.core.recipe import parse_recipe

COMMIT = "c0ffee" * 6 + "c0de"


@dataclass
class Ran:
    code: int
    text: str

    @property
    def recipe(self):
        tables = tomllib.loads(Path("gate/qlora.toml").read_text("utf-8"))
        parse_recipe(tables, Path("gate/qlora.toml"))
        return tables


@pytest.fixture
def qlora(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["qlora", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Ran(stop.value.code, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Works in an empty folder, offline. `hub(name, **config)` puts a model in the Hub's cache."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def publish(name, commit=COMMIT, **config):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        write(repository / "snapshots" / commit / "config.json", json.dumps({"model_type": "llama"} | config))
        write(repository / "refs" / "main", commit)

    publish("acme/chat-1b")
    return publish


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_adapter(folder, base="acme/chat-1b", **settings):
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "base_model_name_or_path": base} | settings
    write(folder / "adapter_config.json", json.dumps(config))
    header = json.dumps({"q_proj.lora_A.weight": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    return folder
