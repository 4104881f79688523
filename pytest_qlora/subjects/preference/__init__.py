"""Whether a judge model, or people, prefer the candidate's answers to the base's."""

from pytest_qlora.subjects.declarations import Contract, Fixture, OptionalTable

FIXTURES = {
    "judge": Fixture(keeps_engine=True),
    "review": Fixture(keeps_engine=True),
}
CONTRACTS = {
    "judge": Contract(
        fixtures=("judge",),
        runs_after="habits",
        optional_table=OptionalTable(
            name="judge",
            next_step=(
                "The decision is HOLD until the recipe has a [judge] table, "
                'with model = "NAME" and url = "http://HOST/v1".'
            ),
        ),
    ),
    "human-review": Contract(
        fixtures=("review",),
        runs_after="judge",
        optional_table=OptionalTable(
            name="review", next_step="`qlora review` writes the sheet for the reviewers.", may_be_empty=True
        ),
    ),
}
