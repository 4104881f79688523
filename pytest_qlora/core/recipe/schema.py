"""The JSON Schema of `qlora.toml`. `qlora schema > pytest_qlora/qlora.schema.json` renews the packaged copy."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from pytest_qlora.core.recipe.tables import Recipe


class _ForToml(GenerateJsonSchema):
    """TOML has no null: a key is there or it is not."""

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if not isinstance(described.get("default"), str | int | float | list):
            described.pop("default", None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    described = Recipe.model_json_schema(schema_generator=_ForToml) | {"title": "qlora.toml"}
    return json.dumps({"$schema": _ForToml.schema_dialect} | described, indent=2) + "\n"
