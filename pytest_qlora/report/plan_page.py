"""A plan as one offline page."""

from importlib import resources
from typing import get_args

import jinja2

from pytest_qlora.core.cards import CARDS
from pytest_qlora.core.evidence.plan import TIGHT_BELOW, Grid, Tenant
from pytest_qlora.report.plan import VALIDATED_ON, Plan


def plan_page(plan: Plan, grid: Grid, rank: int) -> str:
    cards = CARDS if plan.target in CARDS else (plan.target, *CARDS)
    shape = plan.prediction.worst_shape
    data = {
        "tenants": get_args(Tenant),
        "tightBelow": TIGHT_BELOW,
        "cards": [
            {"name": card.name, "bytes": card.usable_bytes, "alike": card.architecture == plan.target.architecture}
            for card in cards
        ],
        "recipe": {"card": plan.target.name, "rows": shape.rows, "length": shape.length, "rank": rank},
        "points": [point.model_dump() for point in grid.points],
    }
    source = resources.files(__package__).joinpath("plan_page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(plan=plan, data=data, validated=", ".join(VALIDATED_ON))
