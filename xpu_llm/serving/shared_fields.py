"""The fields that the agents' two APIs hand to chat as they are."""

from typing import Any

from pydantic import ConfigDict

from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.body import ModelRequest, without_nulls
from xpu_llm.frontend.protocol.requests import ChatRequest, SamplingFields
from xpu_llm.serving.decoding import validated


class AgentRequest(SamplingFields, ModelRequest):
    """What is not the API's own is chat's, which obeys it or refuses it."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def as_chat(self, translated: dict[str, Any]) -> ChatRequest:
        """Only the fields that were given, so that the model's own defaults stand for the rest."""
        shared = {
            name: getattr(self, name) for name in self.model_fields_set & set(AgentRequest.model_fields)
        }
        chat = validated(ChatRequest, (self.model_extra or {}) | shared | without_nulls(translated))
        if chat.n > 1 or chat.logprobs or chat.return_token_ids:
            raise ApiError("n, logprobs and return_token_ids need /v1/chat/completions or /v1/completions.")
        return chat
