"""What all request bodies share: null means absent, and unknown fields are ignored."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

_Item = TypeVar("_Item")

Count = Annotated[StrictInt, Field(ge=0)]
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or each wrong item would cost a thousand bytes


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _from_the_client(cls, values: Any) -> Any:
        return cls.respelled(without_nulls(values)) if isinstance(values, dict) else values

    @classmethod
    def respelled(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turns other spellings into the declared fields. It may change `values`, and raise ValueError."""
        return values


class ModelRequest(Body):
    model: str | None = None


def give(values: dict[str, Any], name: str, value: Any, source: str) -> None:
    """Sets a field from another spelling of it."""
    if value is not None and values.setdefault(name, value) != value:
        raise ValueError(f"{source} contradicts {name}; give only one of them")
