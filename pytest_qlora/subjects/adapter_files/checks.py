"""The check on an adapter's files."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_qlora.core.checking import check
from pytest_qlora.core.text import count, excerpt, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.adapter_files import OFF_THE_TEXT_PATH, base_changing_init
from pytest_qlora.lab.evidence import Layout
from pytest_qlora.subjects.adapter_files.evidence import AdapterFiles, BaseReference, Contents

__all__ = ["files_are_sound"]

_Finding = tuple[bool, str, str]
"""True for a violation or False for a warning, then the finding's code and its message."""

_PREQUANTIZED_NAME = re.compile(r"(-unsloth)?[-_](bnb[-_])?[48]bit$", re.IGNORECASE)
_USUAL_SCALING = (1 / 64, 64)
_SCALE_KEYS = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


@check
def files_are_sound(adapter_files: AdapterFiles) -> Verdict:
    """Check that the adapter has exactly the tensors that its config requires, all finite and with nonzero updates.

    Its tokenizer and the base that it names must fit it too.
    """
    verdict = Verdict("the adapter could not be read", violations=list(adapter_files.problems))
    contents, base = adapter_files.contents, adapter_files.base
    if contents is None or base is None:
        verdict.doubt = Violation(code="evidence.empty", message="the adapter's tensors were not read")
        return verdict
    if contents.unreadable:
        code = "adapter.truncated" if "cut short" in contents.unreadable else "adapter.unreadable"
        verdict.violations.append(Violation(code=code, message=contents.unreadable))
        return verdict
    layout = contents.layout
    findings = [
        *_weight_findings(contents),
        *_config_findings(adapter_files, contents),
        *(_layout_findings(layout, contents, adapter_files.config) if layout else ()),
        *_tokenizer_findings(adapter_files, contents, base),
        *_base_findings(base),
    ]
    for violates, code, message in findings:
        (verdict.violations if violates else verdict.warnings).append(
            Violation(code=f"adapter.{code}", message=message)
        )
    verdict.summary = f"{count(contents.tensors, 'tensor')} of {count(contents.parameters, 'parameter')}"
    verdict.figures = {"tensors": contents.tensors, "parameters": contents.parameters, "modules": contents.modules}
    if layout:
        verdict.summary += f" on {layout.adapted_layers} of {layout.layers} layers of a {layout.architecture}"
    elif not contents.refused:
        verdict.unverified.append(
            "which tensors the adapter must have: that needs its base, and LoRA, IA3, LoHa or LoKr"
        )
        if base.unresolved:
            verdict.doubt = Violation(code="adapter.base_unavailable", message=f"{base.unresolved}; give --base")
    return verdict


def _weight_findings(found: Contents) -> Iterator[_Finding]:
    if not found.tensors:
        yield True, "empty", "the weight file is empty: it holds no tensors, so the model would answer as the base"
    if found.not_finite:
        yield (
            True,
            "not_finite",
            f"NaN or Inf in {count(len(found.not_finite), 'tensor')}: {_short_names(found.not_finite)}",
        )
    if found.dead:
        # Training on text gives no gradient to a vision tower, or to an expert that no token is routed to.
        harmless = len(found.dead) < found.modules and all(map(_may_be_idle, found.dead))
        share = f"{len(found.dead)} of {count(found.modules, 'module')}"
        yield (
            not harmless,
            "zero_update",
            f"the update B x A is zero in {share}, as if untrained: {_short_names(found.dead)}",
        )
    if found.differs_from_pickle:
        message = "adapter_model.bin and adapter_model.safetensors differ, and only the second is loaded"
        yield True, "stale_weights", f"{message}; delete the stale one"
    if found.already_in_base:
        message = "the base's weights already contain this update: the adapter was merged before, or it is a PiSSA"
        yield True, "residual_base", f"{message} adapter for the residual base whose init_lora_weights was cleared"


def _config_findings(files: AdapterFiles, found: Contents) -> Iterator[_Finding]:
    config = files.config
    if config.get("peft_type") == "LORA":
        yield from _scaling_findings(config)
    judged = files.packaged_lora
    if changed := [key for key in _SCALE_KEYS if key in judged and (judged[key] or 0) != (config.get(key) or 0)]:
        edits = "; ".join(f"{key} is {config.get(key)!r}, and was {judged[key]!r}" for key in changed)
        yield True, "scaling", f"the adapter's scale differs from the one that was judged and packaged: {edits}"
    if files.unsaved:
        message = f"the trainer trains {count(len(files.unsaved), 'tensor')} that the adapter's files do not store"
        yield (
            True,
            "unsaved_weights",
            f"{message}: {_short_names(files.unsaved)}; freeze them, or list them in modules_to_save",
        )
    if found.refused:
        code = "unmatched" if re.search(r"not found in the base|No modules were targeted", found.refused) else "config"
        yield True, code, f"PEFT cannot build this adapter on this base: {found.refused}"
    for live in (True, False):
        if keys := [key for key, value in found.unknown_keys.items() if bool(value) is live]:
            effect = "and would ignore their settings; upgrade it" if live else "but their values switch nothing on"
            yield live, "unknown_key", f"this PEFT does not know the config keys {some_of(keys)}, {effect}"
    if init := base_changing_init(config):
        what = f"init_lora_weights = {excerpt(init)} is valid only on a base that the initializer has changed"
        repeatable = init.lower().startswith(("pissa", "olora", "loftq"))
        how = "PEFT repeats that change on loading, but other loaders do not"
        if not repeatable:
            how = "repeating that change needs the training data"
        yield not repeatable, "residual_base", f"{what}; {how}: save it converted to plain LoRA"


def _scaling_findings(config: dict[str, Any]) -> Iterator[_Finding]:
    values = {"r": config.get("r", 8), "lora_alpha": config.get("lora_alpha", 8)}
    for key in ("rank_pattern", "alpha_pattern"):
        if isinstance(config.get(key), dict):
            values |= {f"{key}[{name}]": value for name, value in config[key].items()}
    if bad := [f"{k} = {v!r}" for k, v in values.items() if type(v) not in (int, float) or not 0 < v < math.inf]:
        yield True, "scaling", f"{some_of(bad)}: rank and alpha must be above zero, or the update has no usable scale"
        return
    scaling = values["lora_alpha"] / (math.sqrt(values["r"]) if config.get("use_rslora") else values["r"])
    if not _USUAL_SCALING[0] <= scaling <= _USUAL_SCALING[1]:
        yield False, "scaling", f"the update is scaled by {scaling:.3g}, which is unusual; check lora_alpha and r"


def _layout_findings(layout: Layout, found: Contents, config: dict[str, Any]) -> Iterator[_Finding]:
    missing, unexpected = layout.missing, layout.unexpected
    if missing and (renamed := _find_renamed_key(missing, unexpected)):
        message = f"{count(len(unexpected), 'key')} would be ignored on loading, due to a prefix or another name"
        yield True, "renamed_keys", f"{message}: the file has {renamed[0]} where PEFT looks for {renamed[1]}"
    else:
        if missing and found.tensors:
            yield (
                True,
                "missing_tensors",
                f"{len(missing)} of {layout.expected} tensors are missing: {_short_names(missing)}",
            )
        if unexpected:
            message = f"the config does not call for {count(len(unexpected), 'tensor')} of the file"
            yield True, "unexpected_tensors", f"{message}: {_short_names(unexpected)}"
    for key, (have, wanted) in list(layout.misshapen.items())[:1]:
        tensors = count(len(layout.misshapen), "tensor")
        message = f"{tensors} of the wrong shape: {_short_names([key])} is {have}, not {wanted}"
        yield True, "shape", f"{message}; the rank, the vocabulary or the base is not the one that it was trained with"
    for key, entries in layout.unmatched.items():
        message = f"{key} has entries that match nothing in a {layout.architecture}: {some_of(entries)}"
        lost = "; whatever was trained there was not saved" * (key == "modules_to_save")
        yield not key.endswith("_pattern"), "unmatched", message + lost
    if layout.idle_alternatives:
        yield False, "unmatched", f"target_modules names {some_of(layout.idle_alternatives)}, which it adapts nowhere"
    if 0 < layout.adapted_layers < layout.layers and config.get("layers_to_transform") is None:
        yield False, "few_layers", f"the target modules reach only {layout.adapted_layers} of {layout.layers} layers"


def _find_renamed_key(missing: list[str], unexpected: list[str]) -> tuple[str, str] | None:
    """Return an unexpected key and a missing key that name the same layer, module and matrix, or None."""

    def identity(key: str) -> tuple[str, ...]:
        parts = [part for part in key.split(".") if part != "default" and not part.startswith("_")]
        return (*(part for part in parts if part.isdigit()), *parts[-3:])

    wanted = {identity(key): key for key in missing}
    return next(((key, wanted[identity(key)]) for key in unexpected if identity(key) in wanted), None)


def _tokenizer_findings(files: AdapterFiles, found: Contents, base: BaseReference) -> Iterator[_Finding]:
    tokens, layout = found.tokens, found.layout
    if layout and layout.base_rows:
        yield from _vocabulary_findings(layout, found)
    if found.tokenizer_error:
        yield True, "tokenizer", f"the tokenizer cannot be loaded: {found.tokenizer_error}"
    elif tokens is None:
        essential = not base.declared and layout is not None and layout.base_rows > 0
        yield essential, "no_tokenizer", "no tokenizer was found, so vocabulary and stop tokens were not checked"
    elif not tokens.own:
        yield False, "no_tokenizer", "the adapter has no tokenizer, so it is assumed to be trained with the base's"
    if tokens is None:
        return
    if tokens.moved:
        message = f"{count(len(tokens.moved), 'token')} with different ids than in the base's tokenizer"
        yield True, "tokenizer", f"{message}: {some_of(map(excerpt, tokens.moved))}"
    elif tokens.reads_otherwise:
        parts = f"; the two differ in {some_of(tokens.other_parts)}" * bool(tokens.other_parts)
        yield True, "tokenizer", f"the adapter's tokenizer is not the base's: {tokens.reads_otherwise}{parts}"
    elif tokens.other_parts:
        yield False, "tokenizer", f"the adapter's tokenizer differs from the base's in {some_of(tokens.other_parts)}"
    if tokens.template == "dropped":
        yield True, "template", "the adapter's tokenizer has lost the base's chat template"
    elif tokens.template == "changed":
        yield False, "template", "the adapter's chat template is not the base's; the server must be given this one"
    if tokens.unstopped and files.config.get("task_type") in (None, "CAUSAL_LM"):
        ends = some_of(f"{excerpt(text)} ({token})" for text, token in tokens.unstopped.items())
        message = f"answers end with {ends}, which is not a stop token after reloading"
        fix = "ship a generation_config.json whose eos_token_id lists it"
        yield not (tokens.inherited or files.will_be_packaged), "stop_token", f"{message}; {fix}"


def _vocabulary_findings(layout: Layout, found: Contents) -> Iterator[_Finding]:
    tokens, rows = found.tokens, layout.saved_rows or layout.base_rows
    if tokens and tokens.size > rows:
        message = f"the tokenizer has {tokens.size:,} tokens but the embedding only {rows:,} rows"
        # Some published bases have a token or two more than embedding rows.
        inherited = tokens.size == tokens.base_size
        yield not inherited, "vocabulary", f"{message}; after resizing the vocabulary, save the embeddings too"
    elif rows != layout.base_rows:
        message = f"the vocabulary was resized from {layout.base_rows:,} to {rows:,} rows, so plain PEFT cannot load it"
        if rows < layout.base_rows or not (tokens and tokens.own and tokens.size > layout.base_rows):
            yield True, "vocabulary", f"{message}, and the adapter ships no tokenizer that accounts for that"
        elif not layout.trains_embeddings:
            yield True, "vocabulary", f"{message}, and the new rows were never trained; use trainable_token_indices"
        else:
            yield False, "vocabulary", f"{message} until the base is resized too; ship it merged"
    elif tokens and tokens.added and not layout.trains_embeddings:
        new = f"{count(len(tokens.added), 'new token')} ({some_of(map(excerpt, tokens.added))})"
        message = f"the adapter's tokenizer has {new} on spare rows of the embedding, which were never trained"
        yield True, "vocabulary", f"{message}; use trainable_token_indices"


def _base_findings(base: BaseReference) -> Iterator[_Finding]:
    name, fix = base.recorded, "set base_model_name_or_path to the Hub id"
    if not name:
        yield not base.declared, "base_reference", f"the config names no base; {fix}"
    elif base.is_path:
        yield not base.declared, "base_reference", f"the base is the local path {excerpt(name)}, not portable; {fix}"
    elif base.declared and (base.declared_id == name or (base.stored_quantized and not base.declared_id)):
        if base.recorded_revision and base.declared_revision not in (None, base.recorded_revision):
            yield False, "base_reference", f"the adapter is for another revision of the base, {base.recorded_revision}"
    elif _PREQUANTIZED_NAME.search(name) or (base.stored_quantized and not base.declared):
        yield True, "base_reference", f"the base {excerpt(name)} is a pre-quantized copy; {fix} of the original"
    elif base.declared_id:
        # Mirrors and renamed repositories usually keep the end of the model's name.
        first, second = (model.rpartition("/")[2].casefold() for model in (name, base.declared_id))
        mirrored = first.endswith(second) or second.endswith(first)
        yield not mirrored, "base_reference", f"it was trained on {excerpt(name)}, not on {excerpt(base.declared_id)}"
    elif base.unresolved and re.search(r" is missing|HTTP 404| has no config", base.unresolved):
        yield True, "base_reference", f"{base.unresolved}; {fix}"


def _may_be_idle(module: str) -> bool:
    """Return whether training on text may leave this module untouched."""
    return bool(OFF_THE_TEXT_PATH.search(module) or re.search(r"\.experts\.\d", module))


def _short_names(keys: Iterable[str]) -> str:
    return some_of((key.removeprefix("base_model.model.") for key in keys), 2)
