"""Evidence and limits in, verdict out. Assert the verdict."""

from pytest_qlora.checks.adapter_files import files_are_sound
from pytest_qlora.checks.audit import data_is_sound
from pytest_qlora.checks.cohorts import does_not_regress, improves, passes_every_row
from pytest_qlora.checks.environment import can_train
from pytest_qlora.checks.floors import reaches
from pytest_qlora.checks.generic import that
from pytest_qlora.checks.health import trains_healthily
from pytest_qlora.checks.inventory import explains_its_bytes
from pytest_qlora.checks.masks import supervises_answers
from pytest_qlora.checks.memory import leaves_reserve
from pytest_qlora.checks.merge import merges_faithfully
from pytest_qlora.checks.package import loads_cleanly
from pytest_qlora.checks.paging import pages_within_budget
from pytest_qlora.checks.preference import judge_prefers, reviewers_prefer
from pytest_qlora.checks.preflight import will_fit
from pytest_qlora.checks.rank import justifies_rank
from pytest_qlora.checks.resume import resumes_faithfully
from pytest_qlora.checks.servers import server_accepts
from pytest_qlora.checks.serving import serves_in_time, serves_the_tune
from pytest_qlora.checks.shapes import wastes_little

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
