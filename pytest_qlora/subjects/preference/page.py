"""A review sheet as one page that needs no network."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from pytest_qlora.subjects.preference.evidence import Sheet
from pytest_qlora.subjects.preference.sheets import rating_columns, visible


def sheet_page(sheet: Sheet) -> str:
    template, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("review.html", "review.js"))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    # Only what a reviewer may see reaches the template.
    items = [[visible(text) for text in (item.prompt, item.reference or "", *item.shown)] for item in sheet.items]
    return environment.from_string(template).render(
        id=sheet.id,
        items=items,
        criteria=sheet.criteria,
        columns=["a_is", *rating_columns(sheet)],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
