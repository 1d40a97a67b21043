"""The bodies of the requests for embeddings and scores."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, field_validator, model_validator

from xpu_llm.frontend.protocol.body import Count, Items, ModelRequest, give

# They would change the reply, so none is dropped. Each has the values at which it does nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("messages", "chat_template", "mm_processor_kwargs", "late_chunking"), (False, [], {})),
    **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), (0,)),
    "truncation_side": ("right",),
    "stream": (False,),
}


class PoolingRequest(ModelRequest):
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None  # -1: to the context
    # Whether a vector is normalized, or a score goes through its activation. None: as the model says.
    use_activation: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        if asked := [
            name for name, off in _UNSUPPORTED.items() if name in values and values[name] not in off
        ]:
            raise ValueError(f"this server does not support {', '.join(asked)} here")
        if values.get("truncate") is True:  # as Jina's and Hugging Face's servers take it
            values.setdefault("truncate_prompt_tokens", -1)
        return super().respelled(values)


class EmbeddingRequest(PoolingRequest):
    input: list[str | list[int]]
    dimensions: Annotated[StrictInt, Field(ge=1)] | None = None
    add_special_tokens: bool = True
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"  # these two are for base64
    endianness: Literal["native", "little", "big"] = "native"

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        give(values, "use_activation", values.get("normalize"), "normalize")
        return super().respelled(values)

    @field_validator(
        "input", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]]
    )
    @classmethod
    def _listed(cls, given: Any) -> list[str | list[int]]:
        def is_one(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

        if given == []:
            raise ValueError("is an empty list")
        if is_one(given):
            return [given]
        if isinstance(given, list) and all(map(is_one, given)):
            return given
        raise ValueError("must be a string, a list of token ids, or a list of either")


class PairsRequest(PoolingRequest):
    documents: Annotated[Items[str], Field(min_length=1)]
    instruction: str | None = None  # for a model that is asked in a prompt

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        give(values, "use_activation", values.get("activation"), "activation")
        if isinstance(variables := values.get("chat_template_kwargs"), dict):
            give(values, "instruction", variables.get("instruction"), "chat_template_kwargs.instruction")
        return super().respelled(values)

    @field_validator("documents", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _texts(cls, documents: Any) -> Any:
        return _as_texts(documents)


class ScoreRequest(PairsRequest):
    queries: Annotated[Items[str], Field(min_length=1)]

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        for name, others in (("queries", ("text_1", "data_1")), ("documents", ("text_2", "data_2", "items"))):
            for other in others:
                give(values, name, values.get(other), other)
        return super().respelled(values)

    @field_validator("queries", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _queries(cls, queries: Any) -> Any:
        return _as_texts(queries)

    @model_validator(mode="after")
    def _make_pairs(self) -> "ScoreRequest":
        if len(self.queries) not in (1, len(self.documents)):
            raise ValueError(
                f"give one query, or one for each of the {len(self.documents)} documents, "
                f"not {len(self.queries)}"
            )
        return self


class RerankRequest(PairsRequest):
    query: str
    top_n: Count = 0  # 0: all
    return_documents: bool = True


def _as_texts(given: Any) -> Any:
    """Cohere's and Jina's clients may send a text as {"text": ...}."""
    listed = given if isinstance(given, list) else [given]
    return [one["text"] if isinstance(one, dict) and one.keys() == {"text"} else one for one in listed]
