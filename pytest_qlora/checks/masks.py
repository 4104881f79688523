"""The check on the batches that the trainer really builds."""

from pytest_qlora.checks.findings import (
    TEMPLATE_DATE,
    TEMPLATE_FINDINGS,
    TEMPLATE_LIMITS,
    refuse_shares,
    shown,
    weigh,
    worded,
)
from pytest_qlora.checks.recording import check
from pytest_qlora.core.evidence.data import LabelMasks
from pytest_qlora.core.text import count
from pytest_qlora.core.verdict import Verdict, Violation

_FINDINGS = {
    "all_masked": (
        "reach the model with every label masked",
        "a collator that searches for a response marker is not finding it; keep the labels of setup.train_dataset",
    ),
    "prompt_supervised": (
        "are trained on their prompts",
        "keep the labels of setup.train_dataset, or set training.completion_only_loss = false if this is meant",
    ),
    "text_supervised": (
        "are plain text, which has no prompt to leave out, though the recipe asks for loss on answers only",
        "give them as messages, or as prompt and completion",
    ),
    "stop_masked": (
        "have an answer whose stop token is not supervised, so the model never learns to stop",
        "if the pad token is the EOS, use a collator that masks by position, such as TRL's or DataCollatorForSeq2Seq",
    ),
    "answer_masked": ("have an answer that is only partly supervised", "keep the labels of setup.train_dataset"),
    "padding_supervised": ("are trained on padding", "pad the labels with -100"),
    "labels_shifted": (
        "have labels that are not their own tokens",
        "the model shifts labels itself; do not shift them",
    ),
    "other_text": TEMPLATE_FINDINGS["prompt_not_prefix"],
    **TEMPLATE_FINDINGS,
}
_CODES = {"text_supervised": "prompt_supervised", "other_text": "prompt_not_prefix"}
_LOST = {
    "truncated": ("are cut before the end of an answer", "raise training.max_length"),
    "dropped": ("never reach the model, having no answer within max_length", "raise training.max_length"),
    "removed": (
        "never reach the model though they fit",
        "trainers drop a row whose labels are all masked; look at what the trainer does to setup.train_dataset",
    ),
}


@check
def supervises_answers(masks: LabelMasks, *, rows_lost: float) -> Verdict:
    """Only answers are supervised, whole and to a stop token; at most `rows_lost` of the rows are cut or dropped."""
    refuse_shares(rows_lost=rows_lost)
    total, findings = masks.rows, masks.findings
    verdict = Verdict(
        f"{masks.rows_trained:,} of {count(total, 'row')} reach the model through {masks.collator}; "
        f"{masks.supervised_tokens:,} of {count(masks.tokens, 'token')} are supervised",
        figures={"rows": total, "rows_trained": masks.rows_trained, "supervised_tokens": masks.supervised_tokens},
        details=shown(masks.samples),
    )
    # Now and then an answer's first character joins the prompt's last token.
    limits = TEMPLATE_LIMITS | {"prompt_not_prefix": rows_lost}
    for kind, (what, fix) in _FINDINGS.items():
        if finding := findings.get(kind):
            found = worded(f"masks.{_CODES.get(kind, kind)}", finding, total, what, fix)
            weigh(verdict, found, finding.rows, total, limits.get(kind, 0))
    lost = sum(findings[kind].rows for kind in _LOST if kind in findings)
    for kind, (what, fix) in _LOST.items():
        if finding := findings.get(kind):
            code = "masks.all_masked" if kind == "removed" else f"masks.{kind}"
            weigh(verdict, worded(code, finding, total, what, fix), lost, total, rows_lost)
    _judge_the_rest(verdict, masks)
    if not masks.supervised_tokens and not verdict.violations:
        verdict.violations.append(Violation(code="masks.all_masked", message="no token at all is supervised"))
    return verdict


def _judge_the_rest(verdict: Verdict, masks: LabelMasks) -> None:
    if masks.packing_leak is not None and not masks.packing_leak <= masks.packing_noise:
        message = (
            f"a packed row's hidden states move by {masks.packing_leak:.1%} when the row before it changes; "
            'use packing_strategy = "bfd", or restart position_ids at each row and pass no attention_mask and no cache'
        )
        verdict.violations.append(Violation(code="masks.packing_leak", message=message))
    if finding := masks.findings.get("untrained_token"):
        message = (
            f"{count(finding.rows, 'supervised token')} cannot be told from others by the frozen head: {finding.note}; "
            'add "lm_head" to lora.modules_to_save, or use a base that was trained with these tokens'
        )
        verdict.violations.append(Violation(code="masks.untrained_token", message=message))
    if "template_date" in masks.findings:
        verdict.violations.append(TEMPLATE_DATE)
    if "right_padding" in masks.findings:
        message = (
            "the tokenizer is saved to pad on the right, so in batched generation a short prompt continues from a pad; "
            'load it with padding_side="left" to generate'
        )
        verdict.warnings.append(Violation(code="masks.right_padding", message=message))
