"""Judge whether an exported model, run by its server, still behaves like the candidate that the gate judged."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence

from pytest_qlora.core.text import count, excerpt, signed, some_of, table_lines
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.export.evidence import ChatForm
from pytest_qlora.subjects.quality.checks.cohorts import does_not_regress
from pytest_qlora.subjects.quality.checks.figures import paired_scores
from pytest_qlora.subjects.quality.checks.habits import USUAL_CAUSE
from pytest_qlora.subjects.quality.checks.parity import compare_scores
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.evidence import CohortScores, Pair
from pytest_qlora.subjects.quality.measure.answers import AnswerSource
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.habits import Habits
from pytest_qlora.subjects.quality.measure.server import ServedModel

_SHOWN = 3
_DATE_PARTS = re.compile(r"\d+|\b(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*")


def judge_export(
    lab: Lab,
    task: str,
    served: ServedModel,
    template_problems: list[Violation],
    scores_within: float,
    limits: Mapping[str, float],
) -> Verdict:
    """Judge the task, then the other cohorts and the habits. These are skipped if the task or the template failed."""
    answers = AnswerSource(lab, candidate=served)
    judged, exported = Cohorts(lab, answers=AnswerSource(lab)), Cohorts(lab, answers=answers)
    verdict = keeps_the_task(judged[task], exported[task], scores_within)
    verdict.violations[:0] = template_problems
    if verdict.violations:
        verdict.unverified.append("the habits and the other cohorts: the export had already failed")
    else:
        for name, table in lab.recipe.cohorts.items():
            if table.lm_eval or table.scorer in BY_LOGITS:
                verdict.unverified.append(f"the export's score on {name}: a server gives no likelihoods")
            elif name != task:
                _compare_protected(verdict, judged[name], exported[name], scores_within)
        habits = Habits(lab, answers=answers)
        _add_habits(verdict, {name: does_not_regress(habits[name], by_more_than=limits[name]) for name in habits})
    lengths = [pair for rows in served.prompt_lengths.values() for pair in rows.values()]
    if not template_problems and (odd := sum(ours != theirs for ours, theirs in lengths)):
        message = f"the server splits {odd:,} of {count(len(lengths), 'prompt')} into a different number of tokens"
        verdict.warnings.append(Violation(code="export.tokenizer", message=message))
    return verdict


def template_violations(form: ChatForm, sent: Mapping[str, Mapping[int, str]]) -> list[Violation]:
    """Report a cohort in which the server renders most sampled prompts differently from the judged ones.

    `sent` has the server's text for the sampled rows of each cohort. A few rows may differ harmlessly, for example by a
    trailing space.
    """

    def comparable(text: str) -> str:
        text = text.removeprefix(form.bos_text)  # A server may add the BOS as a token instead.
        return _DATE_PARTS.sub("", text) if form.reads_the_clock else text

    for cohort, prompts in sent.items():
        pairs = [(comparable(form.prompts[at]), comparable(text)) for at, text in prompts.items()]
        if 2 * len(odd := [pair for pair in pairs if pair[0] != pair[1]]) > len(pairs):
            ours, theirs = odd[0]
            start = max(0, len(os.path.commonprefix([ours, theirs])) - 20)  # noqa: RUF071 (these are no paths)
            message = (
                f"the server's prompt is not the judged one on {len(odd)} of {count(len(pairs), 'sampled row')} of "
                f"{cohort}: it has {excerpt(theirs[start:], 80)} in place of {excerpt(ours[start:], 80)}"
            )
            return [Violation(code="export.template", message=message)]
    return []


def keeps_the_task(judged: CohortScores, exported: CohortScores, scores_within: float) -> Verdict:
    """Compare the export's task scores and stopping with the candidate's. Both have the same rows and the same base."""
    before, after = judged.held_out, exported.held_out
    verdict = Verdict(
        f"{exported.adapter_score:.3f} on {judged.name} over {count(len(after), 'row')}, where the judged candidate "
        f"has {judged.adapter_score:.3f} and the base {judged.base_score:.3f}",
        figures={"base": judged.base_score, "judged": judged.adapter_score, "exported": exported.adapter_score},
    )
    _compare(verdict, judged, exported, scores_within)
    stopping, groups = Verdict(""), [pair.group for pair in before]
    stops = ([float(not pair.adapter.truncated) for pair in pairs] for pairs in (before, after))
    compare_scores(stopping, "export", judged.name, next(stops), next(stops), groups, (0, 1), scores_within)
    if stopping.violations:
        cut = f"{sum(pair.adapter.truncated for pair in after):,} of {count(len(after), 'answer')} on {judged.name}"
        verdict.violations.append(Violation(code="export.does_not_stop", message=f"{cut} run to the token limit"))
    if "cohorts" in verdict.figures:
        _check_gain(verdict, judged, exported)
    if verdict.fails:
        verdict.details += _side_by_side(before, after)
    return verdict


def _check_gain(verdict: Verdict, judged: CohortScores, exported: CohortScores) -> None:
    """Require the export to gain over the base, because the limit on scores could allow a small gain to vanish."""
    gain, kept = paired_scores(judged), paired_scores(exported)
    (least, _), (low, high) = gain.interval(0.95), kept.interval(0.95)
    found = f"{signed(kept.mean, low, high)} over the base on {judged.name}, where the candidate gains {gain.mean:+.3f}"
    if least > 0 and high < gain.mean / 2:
        verdict.violations.insert(0, Violation(code="export.lost", message=f"the export has lost the tune: {found}"))
    elif low <= 0:
        verdict.doubt = Violation(code="export.inconclusive", message=f"the export shows no gain: {found}")


def _compare(verdict: Verdict, judged: CohortScores, exported: CohortScores, limit: float) -> None:
    before, after = ([pair.adapter.score for pair in side.held_out] for side in (judged, exported))
    groups = [pair.group for pair in judged.held_out]
    compare_scores(verdict, "export", judged.name, before, after, groups, judged.score_range, limit)


def _compare_protected(verdict: Verdict, judged: CohortScores, exported: CohortScores, limit: float) -> None:
    """Compare the export with the candidate on a protected cohort.

    A starter is scored only in its first round. So a certain loss is a violation, and an undecided one is listed as not
    verified.
    """
    if judged.starter and not judged.starter.applies:
        return
    _compare(part := Verdict(""), judged, exported, limit)
    (verdict.warnings if judged.single_purpose else verdict.violations).extend(part.violations)
    verdict.details += part.details
    verdict.figures.setdefault("cohorts", {}).update(part.figures.get("cohorts", {}))
    if part.violations:
        verdict.details += _side_by_side(judged.held_out, exported.held_out)
    elif part.doubt:
        verdict.unverified.append(f"that the export loses at most {limit:g} on {judged.name}: too few rows to tell")


def _add_habits(verdict: Verdict, habits: Mapping[str, Verdict]) -> None:
    verdict.figures["habits"] = {name: {"status": found.status} | found.figures for name, found in habits.items()}
    for found in habits.values():
        # Leave out the gate's advice about training rows. The candidate kept the habit, so those are not the cause.
        shown = list(itertools.takewhile(lambda line: not line.startswith(USUAL_CAUSE), found.details))
        verdict.details += shown if found.fails else []
        verdict.violations += [Violation(code="export.habit", message=each.message) for each in found.violations]
        verdict.doubt = verdict.doubt or (
            found.doubt and Violation(code="export.inconclusive", message=found.doubt.message)
        )
        verdict.warnings += [each for each in found.warnings if each.code.startswith("regression.")]
    kept = [name for name, found in habits.items() if found.status == "held"]
    verdict.details.append(f"habits kept: {', '.join(kept) or 'none was shown'}")
    if idle := [name for name, found in habits.items() if found.status == "not_applicable"]:
        verdict.unverified.append(f"the habits {some_of(idle, len(idle))}: not required, or too few rows show them")


def _side_by_side(judged: Sequence[Pair], exported: Sequence[Pair]) -> list[str]:
    lost = [(old, new) for old, new in zip(judged, exported, strict=True) if new.adapter.score < old.adapter.score]
    shown = []
    for old, new in lost[:_SHOWN]:
        table = table_lines([("judged", excerpt(old.adapter.spoken)), ("exported", excerpt(new.adapter.spoken))])
        shown += [f"line {old.line}: {excerpt(old.prompt)}", *(f"  {line}" for line in table)]
    return shown
