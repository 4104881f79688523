"""The check on a merged model."""

import json
from collections.abc import Iterator

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.merge.evidence import Differences, Merged
from pytest_qlora.subjects.quality.checks.parity import compare_scores

__all__ = ["merges_faithfully"]

_MARGIN = 2
"""The factor on measured noise. Noise is measured only once, and two models can each be off in opposite directions."""
_LOST_BELOW = 0.4
"""The adapter counts as lost if the merge keeps less than this share of its effect."""


@check
def merges_faithfully(merged: Merged, *, drift_at_most: float, scores_within: float) -> Verdict:
    """Check that the reloaded merge gives the candidate's logits, and loses at most `scores_within` on each cohort.

    `drift_at_most` is how far the logits may drift beyond the measured noise, as a share of the adapter's effect on
    them.
    """
    refuse_negative(drift_at_most=drift_at_most, scores_within=scores_within)
    verdict = Verdict("the merged model could not be judged")
    fit, differences = merged.fit, merged.differences
    if differences:
        verdict.warnings += _difference_warnings(differences)
        if not differences.loadable:
            verdict.violations += _difference_violations(differences)
            return verdict
    if not merged.finite:
        verdict.violations.append(Violation(code="evidence.not_finite", message="the merged logits are not finite"))
    elif not (merged.positions and fit.effect_nats > _MARGIN * merged.noise_nats):
        message = (
            f"the adapter moves the logits by {fit.effect_nats:.2g} nats, within the noise of "
            f"{merged.noise_nats:.2g}, so a merge cannot be told from the base"
        )
        verdict.doubt = Violation(code="merge.no_effect", message=message)
    else:
        verdict.summary = (
            f"the merge keeps {fit.kept:.0%} of the tune, and drifts by {fit.drift_nats / fit.effect_nats:.1%} of its "
            f"effect ({fit.effect_nats:.3g} nats; noise {merged.noise_nats:.2g}) over {merged.positions} positions"
        )
        verdict.figures = {"kept": fit.kept, "drift": fit.drift_nats / fit.effect_nats, "ways_nats": merged.ways}
        verdict.violations += _logit_violations(merged, drift_at_most, verdict.summary)
    verdict.violations[:0] = _folder_violations(merged)
    if len(merged.ways) > 1:
        ways = sorted(merged.ways, key=merged.ways.__getitem__)
        verdict.figures["closest"] = ways[0]
        distances = ", ".join(f"{way} {merged.ways[way]:.3g}" for way in ways)
        verdict.details.append(f"closest to the judged model: {ways[0]} (nats away: {distances})")
    if merged.on_original_base:
        message = (
            f"the merge uses the unquantized base, {merged.quantization_nats:.3g} nats from the judged base; "
            "drift is measured against the adapter on that base, so only the scores test the change of base"
        )
        verdict.warnings.append(Violation(code="merge.other_precision", message=message))
    for name, cohort in merged.cohorts.items():
        rows = [(judged, p) for judged, p in zip(cohort.judged, cohort.pairs, strict=True) if not p.seen_in_training]
        before, after = [judged for judged, _ in rows], [pair.adapter.score for _, pair in rows]
        groups = [pair.group for _, pair in rows]
        compare_scores(verdict, "merge", name, before, after, groups, cohort.score_range, scores_within, cohort.round)
    if not merged.cohorts and verdict.doubt is None:
        verdict.doubt = Violation(code="evidence.empty", message="the merged model was scored on no cohort")
    return verdict


def _folder_violations(merged: Merged) -> Iterator[Violation]:
    if merged.differences:
        yield from _difference_violations(merged.differences)
    if merged.holds_adapter_files:
        message = "the merged folder also holds the adapter's files, so transformers applies it again; remove them"
        yield Violation(code="merge.applied_twice", message=message)
    if merged.retokenized_rows:
        prompts = count(merged.retokenized_rows, "judged prompt")
        message = f"the merged folder's tokenizer or chat template encodes {prompts} differently"
        yield Violation(code="merge.tokenizer", message=message)
    if merged.missing_stop_tokens:
        tokens = some_of(map(str, merged.missing_stop_tokens))
        message = f"judged answers end at token {tokens}, at which the merged generation config does not stop"
        yield Violation(code="merge.stop_tokens", message=message)


def _logit_violations(merged: Merged, limit: float, summary: str) -> Iterator[Violation]:
    fit = merged.fit
    # Quantizing the merge adds an error in a random direction. That excuses drift, but not a weaker effect.
    floor = _MARGIN * (merged.noise_nats + merged.quantization_nats * merged.quantized)
    drifted = fit.drift_nats > limit * fit.effect_nats + floor
    rescaled = abs(fit.kept - 1) > limit + _MARGIN * merged.noise_nats / fit.effect_nats
    if not (drifted or rescaled or fit.kept < _LOST_BELOW):
        return
    if fit.kept < _LOST_BELOW:
        code = "merge.lost"
        cause = "the update was rounded away; merge into 16 bits" if merged.quantized else "the adapter is not in it"
    elif fit.from_doubled_nats < fit.drift_nats / 2:
        code, cause = "merge.applied_twice", "it answers like the base with the adapter applied twice"
    elif rescaled and (not drifted or fit.aside_nats < abs(fit.kept - 1) * fit.effect_nats):
        code = "merge.scale"
        cause = "quantizing rounded part of it away" if merged.quantized else "check alpha, rsLoRA and the patterns"
    else:
        code, cause = "merge.drift", "check the dtype, tied embeddings and the base that it was merged into"
    yield Violation(code=code, message=f"{summary}; the limit is {limit:.0%}: {cause}")


def _difference_violations(found: Differences) -> Iterator[Violation]:
    """Yield the differences from the base that are violations."""
    if found.stale_quantization:
        message = "the merged config.json has a quantization_config, but no tensor is quantized; remove that key"
        yield Violation(code="merge.config", message=message)
    if found.settings:
        changes = (f"{key} is {json.dumps(new)}, not {json.dumps(old)}" for key, (old, new) in found.settings.items())
        yield Violation(code="merge.config", message=f"the merged config differs from the base's: {some_of(changes)}")
    for names, what in (
        (found.unmerged, "still under PEFT's names; save what merge_and_unload() returns"),
        (found.missing_parameters * (not found.unmerged), "of the base missing"),
        (found.resized, "with a different size than in the base"),
    ):
        if names:
            yield Violation(code="merge.tensors", message=f"{count(len(names), 'tensor')} {what}: {some_of(names, 2)}")
    if lost := found.missing_extras:
        message = (
            f"the folder lacks {count(len(lost), 'module')} of the base that transformers skips and a server may need"
        )
        yield Violation(code="merge.tensors", message=f"{message}: {some_of(lost, 2)}; `qlora merge` keeps them")
    if others := [name for name in found.other_weights if not name.endswith(".bin")]:
        message = f"the folder has more than one set of weights, and another loader may use these: {some_of(others)}"
        yield Violation(code="merge.stale_weights", message=message)


def _difference_warnings(found: Differences) -> Iterator[Violation]:
    """Yield the differences from the base that are only warnings."""
    if pickles := [name for name in found.other_weights if name.endswith(".bin")]:
        message = f"the folder also has {some_of(pickles)}, which was not judged and which another loader may use"
        yield Violation(code="merge.stale_weights", message=message)
    if found.moved_keys:
        message = f"the merged config lacks the base's {some_of(found.moved_keys)}, which transformers 4 needs"
        yield Violation(code="merge.config", message=f"{message}; copy the base's config.json")
    if found.missing_files:
        yield Violation(code="merge.side_files", message=f"the folder lacks the base's {some_of(found.missing_files)}")
    if found.unjudged_settings:
        settings = some_of(f"{key} = {json.dumps(value)}" for key, value in found.unjudged_settings.items())
        message = f"the merged generation config has {settings}, which servers apply and which was not judged"
        yield Violation(code="merge.generation", message=message)
    if found.dropped_settings:
        dropped = some_of(found.dropped_settings)
        message = f"the merged generation config omits the base's {dropped}, which judging did not use either"
        yield Violation(code="merge.generation", message=message)
