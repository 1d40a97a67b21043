"""The fields that ask for structured output, in OpenAI's spelling and both of vLLM's."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from xpu_llm.serving.body import Body
from xpu_llm.serving.grammars import choice_grammar, json_grammar, lark_grammar, regex_grammar

Schema = dict[str, Any]


class NamedSchema(Body):
    content: Schema | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError('the type json_schema needs "json_schema": {"name": ..., "schema": ...}')
        return self

    @property
    def answer_schema(self) -> Schema | None:
        """None for free text."""
        given = self.json_schema.content if self.type == "json_schema" and self.json_schema else None
        return None if self.type == "text" else given or {"type": "object"}


class StructuredOutputs(Body):
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None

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
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})

    @model_validator(mode="before")
    @classmethod
    def _from_older_names(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("structured_outputs"):
            return values
        kinds = ("json", "regex", "choice", "grammar")
        older = {kind: values[f"guided_{kind}"] for kind in kinds if values.get(f"guided_{kind}")}
        return values | {"structured_outputs": older}

    @model_validator(mode="after")
    def _only_one(self) -> "OutputFormat":
        if self.structured_outputs.count + (self.response_format.type != "text") > 1:
            raise ValueError("give only one of response_format and the kinds of structured_outputs")
        return self

    def output_grammar(self) -> str | None:
        """Raises ApiError for one that cannot be enforced."""
        if (schema := self.response_format.answer_schema) is not None:
            return json_grammar(schema, "response_format")
        asked, param = self.structured_outputs, "structured_outputs"
        if asked.json_schema is not None or asked.json_object:
            return json_grammar(asked.json_schema, param)
        if asked.regex is not None:
            return regex_grammar(asked.regex, param)
        if asked.choice is not None:
            return choice_grammar(asked.choice, param)
        return None if asked.grammar is None else lark_grammar(asked.grammar, param)
