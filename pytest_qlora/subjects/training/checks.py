"""The checks on a training run's health, and on a run that was stopped and resumed."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, median, variance

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.data.adapter_files import OFF_THE_TEXT_PATH
from pytest_qlora.subjects.training.evidence import LoggedStep, Resumption, RunHistory

__all__ = ["resumes_faithfully", "trains_healthily"]

_Findings = Iterator[tuple[bool, str, str]]
"""For each finding: True for a violation or False for a warning, then its code and its message."""

_SUSPICIOUSLY_LOW = 0.01
_SMALLEST_STEP = 5e-7
"""An adapter counts as frozen if no weight moves this far in an average step.

Adam moves a weight by about the learning rate in each step, and LoRA learns nothing at rates below 1e-6.
"""
_ENOUGH_STEPS = 20
"""In a shorter run, a flat loss or constant clipping is normal."""
_NOTICEABLE_SECONDS = 0.1
_MAX_RESTORE_ERROR = 0.01
_NOISE_MARGIN = 3


@check
def trains_healthily(run: RunHistory, *, validation_rise: float, slowdown: float) -> Verdict:
    """Check that losses are finite and fall, that gradients reach the adapter, and that steps do not slow down.

    `validation_rise` is how far the validation loss may rise, as a share of its lowest value. `slowdown` limits the
    time of late steps divided by the time of early steps.
    """
    refuse_negative(validation_rise=validation_rise, slowdown=slowdown)
    steps = run.steps
    if not steps:
        doubt = Violation(code="evidence.empty", message=f"the {run.origin} logs no loss; lower logging_steps")
        return Verdict("no loss was logged", doubt=doubt)
    verdict = Verdict(
        f"loss {steps[0].loss:.3g} at step {steps[0].step:,} and {steps[-1].loss:.3g} at step {steps[-1].step:,} "
        f"of the {run.origin}",
        figures={"steps": steps[-1].step, "first_loss": steps[0].loss, "last_loss": steps[-1].loss},
    )
    found = list(_non_finite_findings(run))
    if not any(violated for violated, _, _ in found):  # After a NaN, other findings would only be symptoms of it.
        found += [
            *_zero_gradient_findings(run),
            *_gradient_findings(run),
            *_loss_findings(run),
            *_clipping_findings(run),
        ]
        found += [*_validation_findings(run, validation_rise), *_slowdown_findings(steps, slowdown)]
    for violated, code, message in found:
        (verdict.violations if violated else verdict.warnings).append(Violation(code=f"health.{code}", message=message))
    if run.origin != "brief run":
        verdict.unverified.append("the gradient of each LoRA module, and loss scaling: a log does not show them")
    return verdict


@check
def resumes_faithfully(resumed: Resumption, *, within: float) -> Verdict:
    """Check that resuming restores the weights, the optimizer, the batch order and the schedule.

    The final weights may differ from an uninterrupted run's by the share `within` of the distance that training moved
    them, or by three times the measured noise if that is more.
    """
    refuse_negative(within=within)
    allowed = max(within, _NOISE_MARGIN * resumed.noise)
    whole, again = resumed.uninterrupted, resumed.resumed
    verdict = Verdict(
        f"resumed at step {resumed.stopped_at}, the adapter ends {resumed.drift:.2%} of what was learnt "
        f"from the uninterrupted one; {allowed:.2%} is allowed",
        figures={"drift": resumed.drift, "noise": resumed.noise},
        details=[
            f"step {a.step}: loss {a.loss:.5g} uninterrupted, {b.loss:.5g} resumed"
            for a, b in zip(whole, again, strict=False)
        ],
    )

    def violate(code: str, message: str) -> None:
        verdict.violations.append(Violation(code=f"resume.{code}", message=message))

    if not resumed.adapter_error <= _MAX_RESTORE_ERROR:
        violate(
            "adapter_lost",
            f"the restored adapter differs from the saved one by {resumed.adapter_error:.0%} of what was learnt; "
            "its keys may carry a wrapper's prefix, or a trained weight is not in lora.modules_to_save",
        )
    if not resumed.optimizer_error <= _MAX_RESTORE_ERROR:
        violate("optimizer_lost", "the optimizer's state is not restored; turn training.save_only_model off")
    if [step.step for step in whole] != [step.step for step in again]:
        violate("restarted", "the resumed run takes different steps; pass resume_from_checkpoint on to Trainer.train")
    elif [step.batches for step in whole] != [step.batches for step in again]:
        violate(
            "data_order", "the resumed run sees different batches; seed any shuffling, and turn ignore_data_skip off"
        )
    elif [step.learning_rate for step in whole] != [step.learning_rate for step in again]:
        violate("schedule", "the learning rate schedule is not restored; it has to be saved with the optimizer")
    if not resumed.same_start:
        violate(
            "unseeded_init",
            "one seed gave two different initial adapters; the trainer must not reseed from the clock",
        )
    if not resumed.drift <= allowed:
        cause = (
            "" if verdict.violations else "; some state is not saved in checkpoints, or some randomness is not seeded"
        )
        violate("diverged", verdict.summary + cause)
    if resumed.restored_as:
        message = (
            f"a resumed run continues with its adapter in {resumed.restored_as}, so it needs more memory and rounds "
            "differently; the runs were compared in the precision that training starts with"
        )
        verdict.warnings.append(Violation(code="resume.precision", message=message))
    if not whole:
        verdict.doubt = Violation(code="evidence.empty", message="the training ended before anything could be resumed")
    return verdict


def _overflowed(step: LoggedStep) -> bool:
    return step.grad_norm is not None and not math.isfinite(step.grad_norm)


def _non_finite_findings(run: RunHistory) -> _Findings:
    fix = "likely an fp16 overflow or too high a learning rate; use bf16, or lower training.learning_rate"
    overflowed = [step.step for step in run.steps if _overflowed(step)]
    hidden = [step for step in run.steps if step.loss == 0 and (_overflowed(step) or step.grad_norm is None)]
    evaluations = [step for step, loss in run.validation_losses.items() if not math.isfinite(loss)]
    if broken := next((step for step in run.steps if not math.isfinite(step.loss)), None):
        yield True, "not_finite", f"the loss is {broken.loss} at step {broken.step:,}; {fix}"
    elif hidden:
        yield True, "not_finite", f"the loss at step {hidden[0].step:,} is 0.0, which is how Trainer logs NaN; {fix}"
    elif run.finite_weights is False:
        yield True, "not_finite", f"the adapter's weights are not finite after {count(len(run.steps), 'step')}; {fix}"
    elif evaluations:
        cause = f"validation rows may have no answer within max_length; otherwise {fix}"
        yield True, "not_finite", f"the validation loss is not finite at step {evaluations[0]:,}; {cause}"
    elif overflowed:
        # fp16 training occasionally skips a step while it searches for a loss scale, which does no harm.
        lasting = all(map(_overflowed, run.steps[-3:]))
        where = f"at {count(len(overflowed), 'step')}, first at {overflowed[0]:,}"
        yield lasting, "not_finite" if lasting else "overflow", f"the gradient norm is not finite {where}; {fix}"


def _zero_gradient_findings(run: RunHistory) -> _Findings:
    if empty := [step for step in run.steps if step.loss == 0 and step.grad_norm == 0]:
        cause = "every label of those batches is masked; the label-masks contract shows why"
        yield (
            True,
            "no_signal",
            f"loss and gradient are 0 at {count(len(empty), 'step')}, first at {empty[0].step:,}; {cause}",
        )
    elif run.lora_modules is None and all(step.grad_norm == 0 for step in run.steps):
        yield (
            True,
            "no_gradient",
            "the gradient norm is 0 at every step; the adapter is frozen or cut off from the loss",
        )


def _gradient_findings(run: RunHistory) -> _Findings:
    unseen = [name for name in run.modules_without_gradient if OFF_THE_TEXT_PATH.search(name)]
    dead = [name for name in run.modules_without_gradient if ".experts." not in name and name not in unseen]
    if dead or run.lora_modules == len(unseen):
        dead = dead or unseen
        cause = (
            "this happens with re-entrant checkpointing if inputs need no gradient (set use_reentrant = false, or call "
            "enable_input_require_grads), and with a target module that text never passes through"
        )
        yield (
            True,
            "no_gradient",
            f"{len(dead)} of {run.lora_modules} LoRA modules get no gradient: {some_of(dead, 2)}; {cause}",
        )
    elif unseen:
        advice = "they cost memory and learn nothing from text; list them in lora.exclude_modules"
        yield False, "idle_tower", f"{count(len(unseen), 'module')} for images or sound got no gradient; {advice}"
    if idle := sum(".experts." in name for name in run.modules_without_gradient):
        yield (
            False,
            "idle_experts",
            f"{count(idle, 'module')} of experts got no gradient; a brief run may route nothing to them",
        )
    if (loss := run.accumulated_loss) and loss.before > 0 and not 0.75 < loss.after / loss.before < 1.5:
        cause = "a custom loss must divide its sum by num_items_in_batch, or else set model_accepts_loss_kwargs = False"
        figures = f"{loss.before:.3g} alone and {loss.after:.3g} accumulated twice"
        yield True, "accumulation_scale", f"the loss of one batch is {figures}; {cause}"


def _loss_findings(run: RunHistory) -> _Findings:
    steps, losses = run.steps, [step.loss for step in run.steps]
    early = [step.loss for step in steps if step.step <= max(10, steps[-1].step / 50)][:8]
    if early and 0 < max(early) < _SUSPICIOUSLY_LOW:
        cause = "the answers are in the prompts, only template tokens are supervised, or the base knows these rows"
        yield True, "loss_too_low", f"the loss starts at {early[0]:.2g}; {cause}; look at the label masks"
        return
    stuck = "the learning rate is too low or the adapter is frozen; LoRA usually needs 1e-4 to 1e-3"
    rising = "the run is diverging; lower training.learning_rate, or warm up for longer"
    if loss := run.first_batch_loss:
        figures = (
            f"the first batch's loss goes from {loss.before:.5g} to {loss.after:.5g} in {count(len(steps), 'step')}"
        )
        # In so few steps a healthy run's loss may barely move, but its weights always do.
        frozen = run.largest_update is not None and run.largest_update < _SMALLEST_STEP * len(steps)
        if abs(loss.after - loss.before) < (0.01 if frozen else 1e-4) * loss.before:
            yield frozen, "loss_stuck", f"{figures}; {stuck}"
        elif not loss.after <= max(2 * loss.before, loss.before + 1):
            yield True, "loss_rising", f"{figures}; {rising}"
    elif run.origin != "brief run" and len(steps) >= 6 and any(losses):
        size = max(3, len(steps) // 4)
        first, last = losses[:size], losses[-size:]
        # If the loss fell within the first few steps, the mean of the first quarter would hide that fall.
        if fmean(first[:2]) > fmean(first) + 2 * math.sqrt(variance(last)):
            first = first[:2]
        start, end = fmean(first), fmean(last)
        figures = f"the loss goes from {start:.3g} to {end:.3g} over {count(steps[-1].step, 'step')}"
        error = math.sqrt(variance(last) * (1 / size + 1 / len(first)))
        if end > max(1.5 * start, start + 0.5, start + 3 * error):
            yield True, "loss_rising", f"{figures}; {rising}"
        elif end > 0.98 * start - 2 * error:
            shown = steps[-1].step >= _ENOUGH_STEPS and start - end + 2 * error < 0.15 * start
            yield shown and steps[0].step <= max(50, steps[-1].step / 20), "loss_stuck", f"{figures}; {stuck}"


def _clipping_findings(run: RunHistory) -> _Findings:
    limit = run.max_grad_norm
    norms = [step.grad_norm for step in run.steps if step.grad_norm is not None and not _overflowed(step)]
    if limit > 0 and len(norms) >= 4 and sum(norm > limit for norm in norms) >= 0.95 * len(norms):
        # Adam cancels a constant rescaling of the gradient, so only clipping by a large factor shows a defect.
        times, long = median(norms) / limit, run.steps[-1].step >= _ENOUGH_STEPS
        cause = "the loss may be scaled wrongly or the learning rate too high; otherwise raise training.max_grad_norm"
        figures = f"its median of {median(norms):.3g} is {times:.3g} times max_grad_norm = {limit:g}"
        yield times > (10 if long else 1000), "always_clipped", f"the gradient is always clipped: {figures}; {cause}"


def _validation_findings(run: RunHistory, limit: float) -> _Findings:
    losses = dict(sorted(run.validation_losses.items()))
    if len(losses) > 1:
        best, last = min(losses, key=lambda step: losses[step]), max(losses)
        # The absolute minimum of 0.01 keeps a tiny rise from counting when the loss is near zero.
        if losses[last] - losses[best] > max(limit * losses[best], 0.01):
            figures = f"from {losses[best]:.3g} at step {best:,} to {losses[last]:.3g} at step {last:,}"
            fix = f"the model is overfitting; use the checkpoint of step {best:,}, or train less"
            if not best:
                fix = "training harms unseen rows; lower training.learning_rate, and compare the two data files"
            yield run.best_step != best, "validation_rising", f"the validation loss rises {figures}; {fix}"


def _slowdown_findings(steps: Sequence[LoggedStep], limit: float) -> _Findings:
    # The first step is left out, because it also sets up the optimizer and compiles kernels.
    timed = [(step.seconds, step.seconds / (step.tokens or 1)) for step in steps[1:] if step.seconds]
    if len(timed) < 6:
        return
    size = len(timed) // 3
    early, late = timed[:size], timed[-size:]
    # Nearly all late steps must be slow, also per token, so that one stall or one long batch does not count.
    before, after = median(t for t, _ in early), sorted(t for t, _ in late)[size // 4]
    by_token = sorted(t for _, t in late)[size // 4] / median(t for _, t in early)
    if min(after / before, by_token) >= limit and after - before > _NOTICEABLE_SECONDS:
        cause = "memory is spilling to the host or the device is shared; lower the batch size or max_length"
        yield True, "slowdown", f"a step goes from {before:.3g} s to {after:.3g} s; {cause}"
