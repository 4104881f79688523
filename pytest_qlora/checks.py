"""Evidence and limits in, verdict out. Assert the verdict."""

from pytest_qlora.core.checking import that
from pytest_qlora.subjects.adapter_files.checks import files_are_sound
from pytest_qlora.subjects.dataset.checks import data_is_sound, supervises_answers
from pytest_qlora.subjects.environment.checks import can_train
from pytest_qlora.subjects.memory.checks import explains_its_bytes, leaves_reserve, pages_within_budget, wastes_little
from pytest_qlora.subjects.merge.checks import merges_faithfully
from pytest_qlora.subjects.package.checks import loads_cleanly
from pytest_qlora.subjects.plan.checks import will_fit
from pytest_qlora.subjects.preference.checks import judge_prefers, reviewers_prefer
from pytest_qlora.subjects.quality.checks.cohorts import does_not_regress, improves, passes_every_row
from pytest_qlora.subjects.quality.checks.floors import reaches
from pytest_qlora.subjects.rank.checks import justifies_rank
from pytest_qlora.subjects.serving.checks import serves_in_time, serves_the_tune
from pytest_qlora.subjects.serving.server_rules import server_accepts
from pytest_qlora.subjects.training.checks import resumes_faithfully, trains_healthily

__all__ = [
    "can_train",
    "data_is_sound",
    "does_not_regress",
    "explains_its_bytes",
    "files_are_sound",
    "improves",
    "judge_prefers",
    "justifies_rank",
    "leaves_reserve",
    "loads_cleanly",
    "merges_faithfully",
    "pages_within_budget",
    "passes_every_row",
    "reaches",
    "resumes_faithfully",
    "reviewers_prefer",
    "server_accepts",
    "serves_in_time",
    "serves_the_tune",
    "supervises_answers",
    "that",
    "trains_healthily",
    "wastes_little",
    "will_fit",
]
