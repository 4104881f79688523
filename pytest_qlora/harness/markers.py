"""Reads and validates the `contract` and `control` markers."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import pytest

from pytest_qlora.core.recipe import Recipe
from pytest_qlora.core.text import nearest
from pytest_qlora.gate.decision import Planned
from pytest_qlora.subjects.declarations import Fixture, fixtures_named

_PARAMETER_SET = type(pytest.param())


@dataclass(frozen=True)
class Control:
    fault: object
    violates: str
    id: str
    marker: pytest.Mark


def contract_name(node: pytest.Item) -> str | None:
    marker = node.get_closest_marker("contract")
    return marker.args[0] if marker and len(marker.args) == 1 and isinstance(marker.args[0], str) else None


def needed_table(node: pytest.Item) -> object:
    """Return the marker's `needs` argument: a table that the recipe must have, or else the decision is HOLD."""
    marker = node.get_closest_marker("contract")
    return marker.kwargs.get("needs") if marker else None


def controls_of(node: pytest.Item) -> list[Control]:
    """Return the valid controls: the test's own in source order, then those that mark single `parametrize` cases."""
    markers = list(node.iter_markers("control"))[::-1]
    for parametrize in node.iter_markers("parametrize"):
        cases = parametrize.args[1] if len(parametrize.args) > 1 else parametrize.kwargs.get("argvalues")
        for case in cases if isinstance(cases, Collection) else ():  # An iterator can be read only once.
            for given in case.marks if isinstance(case, _PARAMETER_SET) else ():
                marker = given.mark if isinstance(given, pytest.MarkDecorator) else given
                if marker.name == "control" and marker not in markers:
                    markers.append(marker)
    controls: list[Control] = []
    for marker in markers:
        if not _control_problem(marker):
            kind = type(marker.args[0])
            earlier = sum(type(control.fault).__name__ == kind.__name__ for control in controls)
            name = f"{kind.__name__}-{earlier + 1}" if earlier else kind.__name__
            controls.append(Control(marker.args[0], " or ".join(_codes(marker)), f"control-{name}", marker))
    return controls


def _codes(marker: pytest.Mark) -> list[str]:
    """Return the control's `violates` argument as a list, or an empty list if it holds anything but strings."""
    given = marker.kwargs["violates"]
    codes = list(given) if isinstance(given, tuple | list) else [given]
    return codes if all(isinstance(code, str) for code in codes) else []


def _control_of(item: object) -> Control | None:
    return item.callspec.params.get("_qlora_control") if hasattr(item, "callspec") else None


def is_control_of_another_case(item: object) -> bool:
    """Whether the item pairs one `parametrize` case with a control that marks only a different case.

    Such items exist because pytest pairs every case with every control.
    """
    control = _control_of(item)
    return bool(control and isinstance(item, pytest.Item) and control.marker not in item.iter_markers("control"))


def plan_of(item: pytest.Item) -> Planned | None:
    """Describe the item for the receipt, or return None if it does not belong to a contract."""
    if (contract := contract_name(item)) is None:
        return None
    if (control := _control_of(item)) is None:
        return Planned(id=item.nodeid, contract=contract, case=item.nodeid)
    return Planned(
        id=item.nodeid,
        contract=contract,
        case=item.nodeid.removesuffix(item.name) + item.name.replace(control.id, "candidate", 1),
        control=type(control.fault).__name__,
        fault=repr(control.fault),
        violates=control.violates,
    )


def marker_problems(item: pytest.Item) -> Iterator[str]:
    """Yield a message for each marker that is malformed, could have no effect, or would hide a failure."""
    contracts, controls = list(item.iter_markers("contract")), list(item.iter_markers("control"))
    if not contracts:
        if controls:
            yield "it has a control but no contract marker"
        return
    if contract_name(item) is None or len(contracts) > 1 or contracts[0].kwargs.keys() - {"needs"}:
        yield 'a test takes one contract marker, with one name: @pytest.mark.contract("name")'
    if (table := needed_table(item)) not in (None, *Recipe.model_fields):
        yield f"needs takes one table of the recipe, not {table!r}{nearest(str(table), Recipe.model_fields)}"
    yield from filter(None, map(_control_problem, controls))
    if item.get_closest_marker("xfail"):
        yield "xfail would hide a failure of this contract; waive it in [gate.waive] instead"
    if "subtests" in getattr(item, "fixturenames", ()):
        yield "subtests would hide a failure of this contract; use parametrize instead"
    if getattr(item, "instance", None) is not None and not hasattr(item, "callspec"):
        yield "a unittest method cannot be a contract"


def _control_problem(marker: pytest.Mark) -> str | None:
    if len(marker.args) != 1 or marker.kwargs.keys() != {"violates"} or not _codes(marker):
        return 'a control takes a fault and a code: @pytest.mark.control(faults.ZeroedAdapter(), violates="a.code")'
    if callable(marker.args[0]) or marker.args[0] is None:
        return f"a fault is an instance, such as faults.ZeroedAdapter(), and {marker.args[0]!r} is not"
    return None


def fixtures_of(item: pytest.Item) -> list[Fixture]:
    """Return the declarations of the fixtures that the item uses, directly or through other fixtures."""
    return fixtures_named(getattr(item, "fixturenames", ()))


def faults_by_fixture(items: Iterable[pytest.Item]) -> Mapping[str, list[object]]:
    """Map the name of each fixture to the faults of those controls among `items` that use it."""
    faults: dict[str, list[object]] = defaultdict(list)
    for item in items:
        if control := _control_of(item):
            for fixture in getattr(item, "fixturenames", ()):
                faults[fixture].append(control.fault)
    return faults
