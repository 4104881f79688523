"""The recipe, `qlora.toml`: its tables, and how it is read and validated."""

from pytest_qlora.core.recipe.evaluation import CohortTable
from pytest_qlora.core.recipe.reading import parse_recipe, read_tables, salvage_recipe
from pytest_qlora.core.recipe.tables import LIBRARY_TABLES, Dtype, Recipe

__all__ = ["LIBRARY_TABLES", "CohortTable", "Dtype", "Recipe", "parse_recipe", "read_tables", "salvage_recipe"]
