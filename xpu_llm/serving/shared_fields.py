"""The fields that the agents' two APIs hand to chat as they are."""

from typing import Any

from xpu_llm.serving.protocol import SamplingFields


class AgentRequest(SamplingFields):
    """Beyond the API's own, these are chat's extensions, and chat checks them."""

    model: str | None = None
    stream: bool = False
    seed: Any = None
    ignore_eos: Any = None
    structured_outputs: Any = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_fields(self) -> dict[str, Any]:
        """Only those given, so that the model's own defaults stand for the rest."""
        return {name: getattr(self, name) for name in self.model_fields_set & set(AgentRequest.model_fields)}
