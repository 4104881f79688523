"""The table about what a run leaves behind."""

from pydantic import Field

from pytest_qlora.core.recipe.table import Table


class ReceiptTable(Table):
    examples: bool = True
    """False leaves the text of rows and answers out of the receipt, and so out of its reports."""
    releases: str = Field("qlora-out/releases", min_length=1)
    """The folder that `qlora promote` keeps versions in."""
