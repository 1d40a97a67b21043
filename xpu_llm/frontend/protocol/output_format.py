"""The fields that ask for structured output, as OpenAI, vLLM, llama-server and Ollama spell them."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from xpu_llm.frontend.protocol.body import Body, Items, give, without_nulls
from xpu_llm.frontend.structured_output.grammars import choice_grammar, regex_grammar, written_grammar

Schema = dict[str, Any]

_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
_UNSUPPORTED = (
    "structural_tag",
    "whitespace_pattern",
    "disable_any_whitespace",
    "disable_additional_properties",
)
_ONLY_ONE = "give only one of response_format, grammar, json_schema, format and structured_outputs' kinds"


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    content: Schema | None = Field(None, alias="schema")
    json_schema: Schema | None = None  # usually around the schema: {"name": ..., "schema": ...}

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(wrapper := values.get("json_schema"), dict):
            is_bare = "schema" not in wrapper and wrapper.keys() - _WRAPPER_KEYS
            give(values, "schema", wrapper if is_bare else wrapper.get("schema"), "json_schema")
        if "schema" in values:
            if values.setdefault("type", "json_schema") == "text":
                raise ValueError("the type text takes no schema")
        elif values.get("type") == "json_schema":
            raise ValueError(
                'the type json_schema needs a schema: "json_schema": {"name": ..., "schema": ...}'
            )
        return values


class StructuredOutputs(Body):
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        give(values, "json", values.pop("json_schema", None), "json_schema")
        if asked := [name for name in _UNSUPPORTED if values.get(name)]:
            raise ValueError(f"this server does not support {', '.join(asked)}")
        if values and values.keys().isdisjoint(("json", *cls.model_fields, *_UNSUPPORTED)):
            raise ValueError("needs one of json, json_object, regex, choice and grammar")
        return values

    @field_validator("json_schema", mode="before", json_schema_input_type=Schema | str)
    @classmethod
    def _parsed(cls, schema: Any) -> Any:
        try:
            return json.loads(schema) if isinstance(schema, str) else schema
        except RecursionError:
            raise ValueError("is nested too deeply") from None

    @property
    def count(self) -> int:
        others = self.json_schema, self.regex, self.choice, self.grammar
        return self.json_object + sum(value is not None for value in others)


class OutputFormat(Body):
    response_format: ResponseFormat = ResponseFormat.model_validate({})
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        others = [(kind, values.get(f"guided_{kind}")) for kind in ("json", "regex", "choice", "grammar")]
        others += [("grammar", values.get("grammar")), ("json", values.get("json_schema"))]
        ollama = values.get("format")
        others.append(("json_object", True) if ollama == "json" else ("json", ollama))
        if isinstance(given := values.get("structured_outputs", {}), dict):
            values["structured_outputs"] = given = without_nulls(given)
            for kind, value in others:
                if value not in (None, "", []) and given.setdefault(kind, value) != value:
                    raise ValueError(_ONLY_ONE)
        return super().respelled(values)

    @model_validator(mode="after")
    def _only_one(self) -> "OutputFormat":
        if self.structured_outputs.count + (self.response_format.type != "text") > 1:
            raise ValueError(_ONLY_ONE)
        return self

    @property
    def output_param(self) -> str:
        return "structured_outputs" if self.structured_outputs.count else "response_format"

    @property
    def answer_schema(self) -> Schema | None:
        """None unless the answer is to be JSON."""
        if self.response_format.type != "text" or self.structured_outputs.json_object:
            return self.response_format.content or {"type": "object"}
        return self.structured_outputs.json_schema

    def text_grammar(self) -> str | None:
        """For the kinds other than JSON. Raises ApiError for one that cannot be enforced."""
        asked, param = self.structured_outputs, self.output_param
        if asked.regex is not None:
            return regex_grammar(asked.regex, param)
        if asked.choice is not None:
            return choice_grammar(asked.choice, param)
        return None if asked.grammar is None else written_grammar(asked.grammar, param)
