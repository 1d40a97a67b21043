"""A function that the model may call."""

from dataclasses import dataclass, field
from typing import Any

Schema = dict[str, Any]

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "nullable", "$comment", "$schema"}
)
DEFINITIONS = ("$defs", "definitions")
OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties", *DEFINITIONS}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False  # its arguments follow the schema even in a call that is not forced

    @property
    def definition(self) -> Schema:
        """As templates take it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def arguments_schema(self) -> Schema:
        """Admits only objects and, where the schema leaves that open, no parameters but those it lists."""
        schema = {**(self.parameters or {"properties": {}}), "type": "object"}
        properties, required = schema.get("properties"), schema.get("required", [])
        is_plain = (
            schema.keys() <= OBJECT_KEYWORDS
            and isinstance(properties, dict)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
        )
        return {"additionalProperties": False, **schema} if is_plain else schema
