"""Run mutation tests on the checks, the statistics and the decision: `make mutate`.

Each mutant changes one operator, constant or condition. It is tried in a forked process, with the tests that run its
line. Code that only builds messages is not mutated. mutmut is not used because it skips decorated functions, and so
would skip every check.
"""

import argparse
import ast
import copy
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [
    "pytest_qlora/core/checking.py",
    "pytest_qlora/subjects/*/checks.py",
    "pytest_qlora/subjects/*/checks/*.py",
    "pytest_qlora/subjects/serving/server_rules.py",
    "pytest_qlora/stats/*.py",
    "pytest_qlora/gate/decision.py",
]
TESTS = [
    *(str(file.relative_to(ROOT)) for file in sorted(ROOT.glob("tests/subjects/*/test_checks.py"))),
    *(f"tests/subjects/quality/test_{name}.py" for name in ("floors", "cohort_checks", "rounds")),
    *(f"tests/subjects/preference/test_{name}.py" for name in ("judge", "review")),
    *("tests/stats", "tests/gate/test_decision.py"),
]
NEED_A_MODEL = {"pytester", "tiny_base", "random_base", "lab_for", "qlora", "server", "tmp_path"}
WORDING = {"message", "summary", "details", "figures", "shown", "lines", "why", "rule"}
SWAPS: dict[type, list[type]] = {
    **{ast.Lt: [ast.LtE, ast.GtE], ast.LtE: [ast.Lt, ast.Gt], ast.Gt: [ast.GtE, ast.LtE], ast.GtE: [ast.Gt, ast.Lt]},
    **{ast.Eq: [ast.NotEq], ast.NotEq: [ast.Eq], ast.In: [ast.NotIn], ast.NotIn: [ast.In]},
    **{ast.Is: [ast.IsNot], ast.IsNot: [ast.Is], ast.And: [ast.Or], ast.Or: [ast.And]},
    **{ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Div], ast.Div: [ast.Mult]},
}
OPPOSITES = {"min": "max", "max": "min", "any": "all", "all": "any"}


def changed(node: ast.AST, **fields: Any) -> ast.AST:
    vars(other := copy.copy(node)).update(fields)
    return other


def variants(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Compare(ops=ops):
            for at, op in enumerate(ops):
                yield from (changed(node, ops=[*ops[:at], new(), *ops[at + 1 :]]) for new in SWAPS[type(op)])
        case ast.BoolOp(op=op) | ast.BinOp(op=op) | ast.AugAssign(op=op):
            yield from (changed(node, op=new()) for new in SWAPS.get(type(op), []))
        case ast.UnaryOp(op=ast.Not() | ast.USub(), operand=operand):
            yield operand
        case ast.Constant(value=bool(value)):
            yield changed(node, value=not value)
        case ast.Constant(value=int(value)):
            yield changed(node, value=value + 1)
        case ast.Constant(value=float(value)):
            yield changed(node, value=2 * value or 1.0)
        case ast.Name(id=name) if name in OPPOSITES:
            yield changed(node, id=OPPOSITES[name])
        case ast.If():
            yield changed(node, test=ast.Constant(False))


def is_wording(node: ast.AST) -> bool:
    match node:
        case ast.keyword(arg=name):
            return name in WORDING
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
            return any(getattr(part, "id", getattr(part, "attr", "")) in WORDING for part in ast.walk(target))
        case ast.BinOp(left=left):
            return is_wording(left) or (isinstance(left, ast.Constant) and isinstance(left.value, str))
    return isinstance(node, ast.JoinedStr | ast.arguments | ast.Raise)


def nodes(node: ast.AST) -> Iterator[ast.AST]:
    if not is_wording(node):
        yield node
        for child in ast.iter_child_nodes(node):
            if child not in [*getattr(node, "decorator_list", []), getattr(node, "returns", None)]:
                yield from nodes(child)


@dataclass
class Mutant(ast.NodeTransformer):
    file: Path
    module: ast.Module
    owner: ast.FunctionDef | ast.Assign
    old: Any
    new: ast.AST

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)

    def plant(self, functions: list[FunctionType]) -> None:
        """Replace a constant or a function's code in place, so that modules that have imported it get the mutant."""
        module, own = ast.fix_missing_locations(self.visit(self.module)), vars(sys.modules[module_name(self.file)])
        if isinstance(self.owner, ast.Assign):
            before = dict(own)
            exec(ast.unparse(self.owner), own)
            for names in (function.__globals__ for function in functions):
                names.update({name: own[name] for name, old in before.items() if name in names and names[name] is old})
            return
        mutated = {place_of(code): code for code in codes_within(compile(module, self.file, "exec"))}
        for function in functions:
            if self.owner.name in function.__code__.co_qualname.split("."):
                function.__code__ = mutated.get(place_of(function.__code__), function.__code__)

    def __str__(self) -> str:
        old, new = (ast.unparse(node).partition("\n")[0][:90] for node in (self.old, self.new))
        return f"{self.file.relative_to(ROOT)}:{self.old.lineno}: {old}  ->  {new}"


def place_of(code: CodeType) -> tuple[str, str, int]:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def codes_within(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (inner, *codes_within(inner))


def module_name(file: Path) -> str:
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def mutants_of(file: Path) -> Iterator[Mutant]:
    module = ast.parse(file.read_text())
    methods = [each for node in module.body if isinstance(node, ast.ClassDef) for each in node.body]
    for owner in [*module.body, *(each for each in methods if isinstance(each, ast.FunctionDef))]:
        if isinstance(owner, ast.FunctionDef | ast.Assign):
            yield from (Mutant(file, module, owner, old, new) for old in nodes(owner) for new in variants(old))


def passes(item: pytest.Item) -> bool:
    return not any(report.failed for report in runtestprotocol(item, log=False))


class MutationRun:
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.mutants = [mutant for file in files for mutant in mutants_of(file)]
        self.reached_by: dict[tuple[str, int], set[pytest.Item]] = defaultdict(set)
        self.seconds: dict[pytest.Item, float] = {}

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for file in self.files:
            importlib.import_module(module_name(file))
        for item in session.items:
            if NEED_A_MODEL.isdisjoint(getattr(item, "fixturenames", ())):
                self.trace(item)
        functions = [each for each in gc.get_objects() if type(each) is FunctionType]
        self.functions = [each for each in functions if Path(each.__code__.co_filename) in self.files]
        gc.freeze()
        with multiprocessing.get_context("fork").Pool() as pool:
            killed = pool.map(is_killed, range(len(self.mutants)), chunksize=4)
        survivors = [mutant for mutant, dead in zip(self.mutants, killed, strict=True) if not dead]
        left = Counter(mutant.file for mutant in survivors)
        self.report = [*map(str, survivors), *(f"{n:4} survive in {f.relative_to(ROOT)}" for f, n in left.items())]
        self.report.append(f"{sum(killed):,} of {len(killed):,} mutants killed ({sum(killed) / len(killed):.1%})")
        return True

    def trace(self, item: pytest.Item) -> None:
        names, lines, start = set(map(str, self.files)), set(), time.perf_counter()

        def on_line(frame: FrameType, event: str, argument: object) -> Any:
            if frame.f_code.co_filename not in names:
                return None
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return on_line

        sys.settrace(on_line)
        passed = passes(item)
        sys.settrace(None)
        if not passed:
            pytest.exit(f"{item.nodeid} fails without a mutant")
        self.seconds[item] = time.perf_counter() - start
        for file, line in lines:
            self.reached_by[file, line].add(item)
            self.reached_by[file, 0].add(item)

    def kills(self, mutant: Mutant) -> bool:
        file, span = str(mutant.file), range(mutant.old.lineno, mutant.old.end_lineno + 1)
        # No test runs the line of a module-level or folded constant, so use every test that reaches the file.
        items = {item for line in span for item in self.reached_by[file, line]} or self.reached_by[file, 0]
        if not (child := os.fork()):
            try:
                signal.alarm(5 + round(3 * sum(map(self.seconds.__getitem__, items))))  # A mutant may never end.
                mutant.plant(self.functions)
                os._exit(not all(map(passes, sorted(items, key=self.seconds.__getitem__))))
            finally:
                os._exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 2:
            raise RuntimeError(f"cannot plant {mutant}")
        return status != 0


def is_killed(index: int) -> bool:
    return run.kills(run.mutants[index])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", default=SOURCES, help="files or patterns, from the repository's root")
    os.chdir(ROOT)
    run = MutationRun(sorted(file for pattern in parser.parse_args().sources for file in ROOT.glob(pattern)))
    if status := pytest.main(
        [*TESTS, "-qq", "--tb=no", "-m", "not slow and not thorough", "-k", "not seldom"], plugins=[run]
    ):
        sys.exit(status)
    print(*run.report, sep="\n")
