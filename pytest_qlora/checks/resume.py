"""The check on a run that was stopped and resumed."""

from pytest_qlora.checks.recording import check, refuse_negative
from pytest_qlora.core.evidence.runs import Resumption
from pytest_qlora.core.verdict import Verdict, Violation

_RESTORED = 0.01
_NOISE_MARGIN = 3


@check
def resumes_faithfully(resumed: Resumption, *, within: float) -> Verdict:
    """State, batches and schedule are restored, and the final weights differ by at most `within` of what was learnt."""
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

    if not resumed.adapter_error <= _RESTORED:
        violate(
            "adapter_lost",
            f"the restored adapter is {resumed.adapter_error:.0%} of what was learnt from the saved one; its keys "
            "may carry a wrapper's prefix, or a trained weight is not in lora.modules_to_save",
        )
    if not resumed.optimizer_error <= _RESTORED:
        violate("optimizer_lost", "the optimizer's state is not restored; turn training.save_only_model off")
    if [step.step for step in whole] != [step.step for step in again]:
        violate("restarted", "the resumed run takes other steps; pass resume_from_checkpoint on to Trainer.train")
    elif [step.batches for step in whole] != [step.batches for step in again]:
        violate("data_order", "the resumed run sees other batches; seed any shuffling, and turn ignore_data_skip off")
    elif [step.learning_rate for step in whole] != [step.learning_rate for step in again]:
        violate("schedule", "the learning rate schedule is not restored; it has to be saved with the optimizer")
    if not resumed.same_start:
        violate(
            "unseeded_init",
            "one seed gave two different initial adapters; the trainer must not seed anew from the clock",
        )
    if not resumed.drift <= allowed:
        cause = "" if verdict.violations else "; some state is in no checkpoint, or some randomness is not seeded"
        violate("diverged", verdict.summary + cause)
    if resumed.restored_as:
        message = (
            f"a resumed run goes on with its adapter in {resumed.restored_as}, so it needs more memory and rounds "
            "differently; the runs were compared in the precision that training starts with"
        )
        verdict.warnings.append(Violation(code="resume.precision", message=message))
    if not whole:
        verdict.doubt = Violation(code="evidence.empty", message="the training ended before anything could be resumed")
    return verdict
