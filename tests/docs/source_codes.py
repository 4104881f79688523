"""The violation codes in the source, found without running it.

In a module that names `Violation`, every string of the form `family.name` is a code. An f-string of that form has to be
in `BUILT`, which says where its varying parts are written.
"""

import ast
import functools
import re

from pytest_qlora.subjects.dataset import checks as dataset
from tests.support.project import REPOSITORY

PACKAGE = REPOSITORY / "pytest_qlora"
_CODE = re.compile(r"[a-z_]+\.[a-z0-9_]+")
_FILE_NAME = re.compile(r".*\.(bin|cpp|csv|html|jsonl?|md|py|safetensors|toml|txt)|requirements\.lock")


@functools.cache
def modules():
    texts = {file.relative_to(PACKAGE).as_posix(): file.read_text("utf-8") for file in PACKAGE.rglob("*.py")}
    return {name: ast.parse(text) for name, text in texts.items() if re.search(r"\bViolation\b", text)}


def _nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def _assigned(tree, name):
    return [node.value for node in _nodes(tree, ast.Assign) if ast.unparse(node.targets[0]) == name]


def _strings(node, function):
    match node:
        case ast.Constant(str(text)):
            return [text]
        case ast.IfExp():
            return _strings(node.body, function) + _strings(node.orelse, function)
        case ast.Name(name) if values := _assigned(function, name):
            return [text for value in values for text in _strings(value, function)]
    raise AssertionError(f"line {node.lineno}: cannot tell which codes {ast.unparse(node)} stands for")


def yielded(tree):
    """From each `yield ..., code, message`."""
    return [
        text
        for function in _nodes(tree, ast.FunctionDef)
        for node in _nodes(function, ast.Yield)
        if isinstance(node.value, ast.Tuple)
        for text in _strings(node.value.elts[-2], function)
    ]


def passed(trees, function, *positions):
    """The arguments at these positions, joined by a dot, in each call of that function."""
    calls = [call for tree in trees for call in _nodes(tree, ast.Call) if ast.unparse(call.func) == function]
    return [".".join(ast.literal_eval(call.args[at]) for at in positions) for call in calls]


def _scored_families(_):
    return passed(modules().values(), "compare_scores", 1)


BUILT = {
    ("subjects/adapter_files/checks.py", "adapter.{}"): yielded,
    ("subjects/dataset/checks.py", "data.{}"): lambda _: dataset.ROW_FINDINGS,
    ("subjects/quality/checks/cohorts.py", "{}.{}"): lambda tree: passed([tree], "_compare", 2, 3),
    ("subjects/quality/checks/cohorts.py", "{}.inconclusive"): lambda tree: passed([tree], "_compare", 2),
    ("subjects/environment/checks.py", "environment.{}"): yielded,
    ("subjects/environment/checks.py", "{}.{}"): lambda _: [],  # A compute capability.
    ("subjects/training/checks.py", "health.{}"): yielded,
    # Rows that the trainer removed are reported as masks.all_masked.
    ("subjects/dataset/checks.py", "masks.{}"): lambda _: (
        {dataset._CODES.get(kind, kind) for kind in dataset.MASK_FINDINGS | dataset.LOST_ROW_FINDINGS} - {"removed"}
        | set(dataset.TEMPLATE_FINDINGS)
    ),
    ("subjects/training/checks.py", "resume.{}"): lambda tree: passed([tree], "violate", 0),
    ("subjects/quality/checks/parity.py", "{}.inconclusive"): _scored_families,
    ("subjects/quality/checks/parity.py", "{}.scores"): _scored_families,
    ("subjects/serving/server_rules.py", "serving.{}"): yielded,
    ("subjects/serving/checks.py", "serving.{}"): lambda tree: [
        key.value for key in _assigned(tree, "breaches")[0].keys
    ],
}
"""By module and f-string: a function of the module's tree that gives what goes between the braces."""


def templates():
    """Each f-string that has the form of a code, with its module."""
    found = {
        (name, "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values))
        for name, tree in modules().items()
        for node in _nodes(tree, ast.JoinedStr)
    }
    return {(name, template) for name, template in found if _is_code(template.replace("{}", "x"))}


def computed_otherwise():
    """Each `code=` that is joined or formatted in some way that this module cannot follow."""
    return [
        f"{name}:{node.lineno}"
        for name, tree in modules().items()
        for node in _nodes(tree, ast.keyword)
        if node.arg == "code"
        and not isinstance(node.value, ast.Constant | ast.Name | ast.IfExp | ast.JoinedStr)
        and not ast.unparse(node.value).endswith(".code")  # Another violation's.
    ]


def _is_code(text):
    return isinstance(text, str) and _CODE.fullmatch(text) and not _FILE_NAME.fullmatch(text)


def codes():
    found = {node.value for tree in modules().values() for node in _nodes(tree, ast.Constant) if _is_code(node.value)}
    for (name, template), parts in BUILT.items():
        found |= {template.format(*part.split(".")) for part in parts(modules()[name])}
    return found
