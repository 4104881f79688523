"""The manual's shell commands: finding them, parsing them and running them."""

import contextlib
import functools
import io
import re
import shlex
from pathlib import Path

import pytest
import typer

from pytest_qlora import cli
from tests.docs import pages

SHELLS = ("sh", "bash", "shell", "console")
OTHER_LANGUAGES = ("json", "python", "text", "toml", "yaml")


def commands_in(language, text):
    """Without prompts, comments and output, and with `a && b` as two."""
    lines = re.sub(r"\\\n", " ", text).splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    parts = [part for line in lines for part in re.sub(r"(^|\s)#.*", "", line).split("&&")]
    return [" ".join(part.split()) for part in parts if part.strip()]


def commands(page):
    return [command for kind, text in pages.blocks(page) if kind in SHELLS for command in commands_in(kind, text)]


@functools.cache
def _qlora():
    return typer.main.get_command(cli.build_app())


def subcommand(words):
    """The `qlora` subcommand that the words begin with, and the rest of them."""
    command = _qlora()
    while words and not words[0].startswith("-") and hasattr(command, "commands"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def split(command):
    """The program, its arguments, and the file that its output goes to."""
    line, _, output = command.partition(" > ")
    program, *arguments = shlex.split(line)
    return program, arguments, output


class Shell:
    """Runs commands in this process, so that their workers fork from one import of the training stack."""

    def __init__(self, pytester, monkeypatch, substitutions):
        self.pytester, self.monkeypatch, self.substitutions = pytester, monkeypatch, substitutions

    def run(self, command):
        """The exit status, and all that was printed."""
        program, arguments, output = split(command)
        arguments = [str(self.substitutions[word]() if word in self.substitutions else word) for word in arguments]
        status, printed, errors = {"cd": self._cd, "pytest": self._pytest, "qlora": self._qlora}[program](*arguments)
        if output:
            Path(output).write_text(printed, "utf-8")
        return status, printed + errors

    def _cd(self, folder):
        self.monkeypatch.chdir(folder)
        return 0, "", ""

    def _pytest(self, *arguments):
        result = self.pytester.runpytest_inprocess(*arguments)
        return int(result.ret), result.stdout.str(), result.stderr.str()

    def _qlora(self, *arguments):
        self.monkeypatch.setattr("sys.argv", ["qlora", *arguments])
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, out.getvalue(), errors.getvalue()
