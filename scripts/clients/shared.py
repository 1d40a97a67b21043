from typing import Literal

from pydantic import BaseModel

from tests.support import REPOSITORY

SERVE = REPOSITORY / ".venv/bin/python", "-m", "xpu_llm.serve"
QUESTION = "What is the capital of France?"


class Weather(BaseModel):
    """Says whether it rains in a city."""

    city: Literal["Paris", "Lima"]
