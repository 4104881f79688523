"""What it means that a merged folder differs from its base in more than the values of its weights."""

import json
from collections.abc import Iterator

from pytest_qlora.core.evidence.merge import Differences
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import Violation


def grave_differences(found: Differences) -> Iterator[Violation]:
    if found.stale_quantization:
        message = "its config.json has a quantization_config, but no tensor is quantized; remove that key"
        yield Violation(code="merge.config", message=message)
    if found.settings:
        changes = (f"{key} is {json.dumps(new)}, not {json.dumps(old)}" for key, (old, new) in found.settings.items())
        yield Violation(code="merge.config", message=f"its config differs from the base's: {some_of(changes)}")
    for names, what in (
        (found.unmerged, "still under PEFT's names; save what merge_and_unload() returns"),
        (found.missing_parameters * (not found.unmerged), "of the base missing"),
        (found.resized, "of another size than in the base"),
    ):
        if names:
            yield Violation(code="merge.tensors", message=f"{count(len(names), 'tensor')} {what}: {some_of(names, 2)}")
    if lost := found.missing_extras:
        message = f"it lacks {count(len(lost), 'module')} of the base that transformers skips and a server may need"
        yield Violation(code="merge.tensors", message=f"{message}: {some_of(lost, 2)}; `qlora merge` keeps them")
    if others := [name for name in found.other_weights if not name.endswith(".bin")]:
        message = f"it holds more than one set of weights, and another loader may take these: {some_of(others)}"
        yield Violation(code="merge.stale_weights", message=message)


def minor_differences(found: Differences) -> Iterator[Violation]:
    if pickles := [name for name in found.other_weights if name.endswith(".bin")]:
        message = f"it also holds {some_of(pickles)}, which was not judged and which another loader may take"
        yield Violation(code="merge.stale_weights", message=message)
    if found.moved_keys:
        message = f"its config lacks the base's {some_of(found.moved_keys)}, so transformers 4 takes other values"
        yield Violation(code="merge.config", message=f"{message}; copy the base's config.json")
    if found.missing_files:
        yield Violation(code="merge.side_files", message=f"it lacks the base's {some_of(found.missing_files)}")
    if found.unjudged_settings:
        settings = some_of(f"{key} = {json.dumps(value)}" for key, value in found.unjudged_settings.items())
        message = f"its generation config has {settings}, which servers apply and which was not judged"
        yield Violation(code="merge.generation", message=message)
    if found.dropped_settings:
        message = f"its generation config leaves out the base's {some_of(found.dropped_settings)}, as the judging did"
        yield Violation(code="merge.generation", message=message)
