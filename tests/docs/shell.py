"""Find, parse and run the shell commands of the manual."""

import contextlib
import functools
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from pytest_qlora import cli
from tests.docs import pages

SHELLS = ("sh", "bash", "shell", "console")
OTHER_LANGUAGES = ("json", "python", "text", "toml", "yaml")


def commands_in(language, text):
    """The commands in one code block, without prompts, comments or output. `a && b` counts as two commands."""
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
    """Runs `qlora` and `pytest` in this process, so that the training libraries are imported only once."""

    def __init__(self, pytester, monkeypatch, substitutions):
        self.pytester, self.monkeypatch, self.substitutions = pytester, monkeypatch, substitutions

    def run(self, command):
        """Run a command. Return its exit status and everything that it printed."""
        program, arguments, output = split(command)
        arguments = [str(self.substitutions.get(word, word)) for word in arguments]
        programs = {"cd": self._cd, "pytest": self._pytest, "python": self._python, "qlora": self._qlora}
        status, printed, errors = programs[program](*arguments)
        if output:
            Path(output).write_text(printed, "utf-8")
        return status, printed + errors

    def _cd(self, folder):
        self.monkeypatch.chdir(folder)
        return 0, "", ""

    def _pytest(self, *arguments):
        result = self.pytester.runpytest_inprocess(*arguments)
        return int(result.ret), result.stdout.str(), result.stderr.str()

    def _python(self, *arguments):
        result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        return result.returncode, result.stdout, result.stderr

    def _qlora(self, *arguments):
        self.monkeypatch.setattr("sys.argv", ["qlora", *arguments])
        out, errors = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors), pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, out.getvalue(), errors.getvalue()
