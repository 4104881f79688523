"""Made-up evidence, for tests of the checks."""

from pytest_qlora import GiB
from pytest_qlora.subjects.memory.evidence import MemoryTrace, PhasePeak, Shape
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair
from pytest_qlora.subjects.rank.evidence import Arm, Frontier

WORST = Shape(rows=4, length=2048)
PHASES = ("load", "forward", "backward", "optimizer", "evaluation", "save")


def peak(phase, reserved=GiB, shape=WORST):
    return PhasePeak(phase=phase, shape=shape, allocated_bytes=GiB // 2, reserved_bytes=reserved, outside_bytes=GiB)


def trace(*peaks, **more):
    return MemoryTrace(device="d", target="t", capacity_bytes=24 * GiB, worst_shape=WORST, peaks=list(peaks), **more)


def cohort(*groups, seen=0):
    """Build scores from groups of (rows, base score, adapter score). The first `seen` rows were seen in training."""
    scores = [(before, after) for rows, before, after in groups for _ in range(rows)]
    pairs = [
        Pair(
            line=line,
            prompt="\x1b[2Jprompt",
            base=Answer(score=before, text="b"),
            adapter=Answer(score=after, text="a", truncated=True),
            seen_in_training=line < seen,
        )
        for line, (before, after) in enumerate(scores)
    ]
    return CohortScores(name="c", scorer="exact", pairs=pairs, max_new_tokens=8, batch_size=8, leakage_checked=True)


def frontier(chosen, arms, validation=("task",)):
    """Build a rank frontier. Each arm is (rank, peak GB, then for each seed how many of 1,000 rows it gets right)."""
    return Frontier(
        chosen_rank=chosen,
        steps=16,
        seeds=list(range(len(arms[0]) - 2)),
        arms=[
            Arm(rank=rank, peak_bytes=round(gb * 1e9), scores={"task": [[1] * n + [0] * (1000 - n) for n in seeds]})
            for rank, gb, *seeds in arms
        ],
        validation_cohorts=list(validation),
    )
