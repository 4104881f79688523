"""An adapter that has lost everything but its task."""

from pathlib import Path

from tests.support.receipts import load, save


def test_it_is_rejected_with_both_ways_out(router):
    outcome = router.gate()
    assert outcome.decision == "REJECT"
    assert "`qlora replay`" in outcome.text
    assert "--single-purpose" in outcome.text


def test_it_is_promoted_as_what_it_is(router, qlora):
    router.recipe["gate"]["single_purpose"] = True
    outcome = router.gate()
    assert (outcome.code, outcome.decision) == (0, "PROMOTE"), outcome.text
    assert "language 1.00 -> 0." in outcome.text
    assert any("single-purpose" in what for what in outcome.receipt["predicate"]["unverified"])
    assert qlora("promote").code == 0
    card, report = Path("qlora-out/releases/current/README.md"), Path("qlora-out/report.html")
    for text in (outcome.text, card.read_text(), report.read_text(), qlora("report", "--format", "markdown").text):
        assert "Single-purpose: it was gated on its task alone" in text

    statement = load()
    del statement["predicate"]["single_purpose"], statement["predicate"]["recipe"]["gate"]["single_purpose"]
    assert "results.roster" in qlora("verify", save(statement), "--json").codes


def test_its_task_is_still_required(router):
    router.recipe["gate"]["single_purpose"] = True
    router.recipe["cohorts"]["language"]["habits"] = False
    outcome = router.gate("-k", "candidate")
    assert (outcome.decision, outcome.statuses("regression")) == ("REJECT", ["violated"])
    assert "--single-purpose" not in outcome.text
