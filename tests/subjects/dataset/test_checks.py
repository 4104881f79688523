"""Verdicts of the checks on training rows and label masks, from evidence built in the test."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.dataset.evidence import DataAudit, DataFile, Finding, LabelMasks, Lengths, Overlap
from tests.support.verdicts import said

LIMITS = {"truncated": 0.01, "duplicates": 0.02, "conflicts": 0.03, "leaked": 0.04}


def rows(count):
    return Finding(rows=count, lines=[1])


def of_100_rows(kind, fields, changes):
    """Build evidence on 100 rows. A keyword that is not a field names a finding, and gives its number of rows."""
    findings = {key: rows(value) for key, value in changes.items() if key not in kind.model_fields}
    fields |= {"rows": 100, "tokens": 900, "supervised_tokens": 300, "max_length": 9, "samples": []}
    return kind(**fields | {key: changes[key] for key in changes.keys() - findings.keys()}, findings=findings)


def audited(changes, **limits):
    fields = {"lengths": Lengths(p50=1, p90=1, p99=1, max=1), "personal_data": {}, "overlaps": []}
    return said(checks.data_is_sound(of_100_rows(DataAudit, fields, changes), **LIMITS | limits))


def overlap(same=0, near=0):
    found = {"same": rows(same) if same else None, "near": rows(near) if near else None}
    return {"overlaps": [Overlap(held_out="test", source="train", of_rows=100, **found)]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"rows": 0}, "?empty"),
        *(({kind: 1}, kind) for kind in ("missing_answer", "empty_answer", "empty_prompt", "double_bos")),
        *(({kind: 1}, kind) for kind in ("answer_altered", "turn_dropped", "templated_twice")),
        *(({kind: 100}, f"~{kind}") for kind in ("conflicting_answers", "past_context", "near_duplicate", "long")),
        *(({kind: 100}, f"~{kind}") for kind in ("special_token", "stop_token", "prompt_not_prefix", "template_date")),
        ({"duplicate": 2, "conflicting_labels": 3}, "~duplicate ~conflicting_labels"),
        ({"duplicate": 3, "conflicting_labels": 4}, "duplicate conflicting_labels"),
        ({"truncated": 1}, "~truncated"),
        ({"dropped": 1}, "~truncated"),
        ({"truncated": 1, "dropped": 1}, "truncated"),
        ({"text_lost": 5}, "~text_lost"),
        ({"text_lost": 6}, "text_lost"),
        (overlap(4, 100), "~leakage ~near_leakage"),
        (overlap(5), "leakage"),
    ],
    ids=str,
)
def test_each_row_finding_gives_its_verdict(changes, expected):
    assert audited(changes) == expected


def test_optional_limits_turn_warnings_into_violations():
    assert audited({"near_duplicate": 2} | overlap(near=2), near_duplicates=0.01) == "near_duplicate near_leakage"
    assert audited({"rows": 1, "duplicate": 1}, duplicates=0.5) == "duplicate"
    assert audited({"duplicate": 100}, duplicates=1, leaked=0) == "~duplicate"
    found = of_100_rows(
        DataAudit, {"lengths": Lengths(p50=1, p90=1, p99=1, max=1), "overlaps": []}, {"personal_data": {}}
    )
    found = found.model_copy(update={"findings": {"personal_data": rows(1)}})
    verdicts = [checks.data_is_sound(found, **LIMITS, personal_data=limit) for limit in (None, 0.01, 0)]
    assert list(map(said, verdicts)) == ["~personal_data", "~personal_data", "personal_data"]


@pytest.mark.parametrize("name", [*LIMITS, "near_duplicates", "personal_data"])
@pytest.mark.parametrize("limit", [-0.1, 1.5])
def test_a_limit_on_rows_is_a_share(name, limit):
    with pytest.raises(BadInput, match=name):
        audited({}, **{name: limit})


@pytest.mark.parametrize(
    ("mode", "personal", "private", "expected"),
    [
        (0o644, {}, False, ""),
        (0o644, {"email": 1}, False, "~permissions"),
        (0o602, {}, False, "~permissions ~permissions"),
        (0o644, {}, True, "permissions permissions"),
        (0o660, {"email": 1}, True, ""),
        (None, {}, True, ""),
    ],
)
def test_file_permissions_are_checked(mode, personal, private, expected):
    files = [DataFile(name=name, rows=100, mode=mode) for name in ("train", "test")]
    assert audited({"files": files, "personal_data": personal}, private_files=private) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        *(
            ({kind: 1}, kind)
            for kind in ("all_masked", "stop_masked", "stop_token", "untrained_token", "template_date")
        ),
        ({"text_supervised": 1}, "prompt_supervised"),
        ({"other_text": 1}, "prompt_not_prefix"),
        ({"prompt_not_prefix": 2, "text_lost": 5}, "~text_lost ~prompt_not_prefix"),
        ({"prompt_not_prefix": 3, "text_lost": 6}, "text_lost prompt_not_prefix"),
        ({"earlier_turn": 100, "right_padding": 1}, "~earlier_turn ~right_padding"),
        ({"truncated": 1, "dropped": 1}, "~truncated ~dropped"),
        ({"truncated": 2, "removed": 1}, "truncated all_masked"),
        ({"supervised_tokens": 0}, "all_masked"),
        ({"supervised_tokens": 0, "dropped": 100}, "dropped"),
        ({"packing_leak": 0.01}, ""),
        *(({"packing_leak": leak}, "packing_leak") for leak in (0.011, math.nan)),
    ],
    ids=str,
)
def test_each_mask_finding_gives_its_verdict(changes, expected):
    fields = {"rows_trained": 100, "batches": 9, "collator": "C", "stop_tokens": [1], "packing_leak": None}
    masks = of_100_rows(LabelMasks, fields | {"packing_noise": 0.01}, changes)
    assert said(checks.supervises_answers(masks, rows_lost=0.02)) == expected
