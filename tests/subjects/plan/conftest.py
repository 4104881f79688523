"""A small base config, and a fixture that runs the `qlora` command."""

import json
import sys

import pytest

from pytest_qlora import cli
from tests.subjects.plan import reference

SMALL = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 16384,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
"""A base with a real model's width, which does not slow a trace, and only one layer."""


class Command:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.monkeypatch, self.capsys = folder, monkeypatch, capsys
        self.base = reference.write_base(folder, SMALL)

    def __call__(self, *arguments):
        self.monkeypatch.setattr(sys, "argv", ["qlora", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        self.out, self.err = self.capsys.readouterr()
        return stopped.value.code

    def json(self, *arguments):
        self.code = self(*arguments, "--json")
        return json.loads(self.out)

    def plan(self, *settings, options=()):
        """Return the base's plan as JSON, with each of `settings` passed to `--set`."""
        return self.json("plan", self.base, *options, *(word for setting in settings for word in ("--set", setting)))


@pytest.fixture
def qlora(project, monkeypatch, capsys):
    """Run `qlora` in this process and in the project's environment, so that all tests share one fork server."""
    return Command(project.root, monkeypatch, capsys)
