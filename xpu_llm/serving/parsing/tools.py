"""A function that the model may call."""

from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)

    @property
    def arguments_schema(self) -> Schema:
        """Admits only objects, and only the empty one if the tool names no parameters."""
        schema = {**(self.parameters or {}), "type": "object"}
        if not any(schema[key] for key in schema.keys() - {"type", "title", "description", "$schema"}):
            return {"type": "object", "properties": {}, "additionalProperties": False}
        return schema
