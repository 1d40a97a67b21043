"""Times streamed completions from any OpenAI-style server."""

import json
import time
from dataclasses import dataclass
from typing import Any

import httpx

from xpu_llm.base.errors import UserError

_SILENCE_SECONDS = 1800  # a slow machine reads a long prompt for minutes


@dataclass(frozen=True)
class Timing:
    sent: float
    first_token: float
    last_token: float


class Endpoint:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        # No proxy: it would be measured too.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(_SILENCE_SECONDS, connect=10),
            trust_env=False,
        )
        try:
            gpus = self._checked(self._client.get(f"{self.url}/v1/models", timeout=30)).json()["data"]
            self.gpu: dict[str, Any] = next((gpu for gpu in gpus if gpu["id"] == model), gpus[0])
            self.model: str = model or self.gpu["id"]
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"Cannot reach {self.url}: {error}. Is the server running?") from None
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.url}/v1/models does not list a model as OpenAI's API does.") from None

    def complete(self, prompt: list[int], output_tokens: int) -> Timing:
        request = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        reported = None
        sent = time.perf_counter()
        try:
            with self._client.stream("POST", f"{self.url}/v1/completions", json=request) as response:
                for line in self._checked(response).iter_lines():
                    if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                        continue
                    event = json.loads(data)
                    if "error" in event:
                        raise UserError(f"{self.url} failed in mid-stream: {event['error']}")
                    if event.get("choices"):
                        arrivals.append(time.perf_counter())
                    reported = (event.get("usage") or {}).get("completion_tokens", reported)
        except (httpx.HTTPError, ValueError) as error:
            raise UserError(f"The stream from {self.url} broke: {error!r}") from None
        produced = min(len(arrivals), output_tokens) if reported is None else reported
        if produced != output_tokens:
            raise UserError(
                f"{self.url} sent {produced} of {output_tokens} tokens. Does it honour ignore_eos?"
            )
        if len(arrivals) < min(output_tokens, 2):
            raise UserError(f"{self.url} does not stream its tokens, so they cannot be timed.")
        return Timing(sent, arrivals[0], arrivals[-1])

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.status_code != httpx.codes.OK:
            body = response.read()[:500].decode(errors="replace")
            raise UserError(f"{response.url} answered {response.status_code}: {body}")
        return response
