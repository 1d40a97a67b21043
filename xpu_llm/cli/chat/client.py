"""Streams a chat reply from any OpenAI-style server."""

import json
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import httpx

from xpu_llm.base.errors import UserError
from xpu_llm.bench.endpoint import Endpoint
from xpu_llm.cli.chat.display import harmless


@dataclass(frozen=True)
class Piece:
    text: str
    thinking: str
    finish_reason: str | None
    tokens: int | None  # of the whole reply so far, if the server tells


class ReplyError(Exception):
    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.is_context_full = code == "context_length_exceeded" or "maximum context length" in message


class ChatClient:
    def __init__(self, url: str, api_key: str | None, model: str | None) -> None:
        try:
            endpoint = Endpoint(url, api_key, model)
        except UserError as error:  # it may quote the server
            raise UserError(harmless(str(error))) from None
        self.model = str(endpoint.model)
        self._url = endpoint.url
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=10),  # the person decides how long to wait
            trust_env=False,
        )

    def close(self) -> None:
        self._http.close()

    def reply(self, fields: dict[str, Any]) -> Generator[Piece]:
        """Raises ReplyError. Closing it early tells the server to stop."""
        body = {name: value for name, value in fields.items() if value is not None}
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        finished = False
        try:
            with self._http.stream("POST", f"{self._url}/v1/chat/completions", json=body) as response:
                if response.status_code != httpx.codes.OK:
                    raise _refusal(response)
                for line in response.iter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        piece = _piece(json.loads(data))
                        finished |= piece.finish_reason is not None
                        yield piece
        except httpx.HTTPError as error:
            raise ReplyError(f"The connection to {self._url} failed: {error}") from None
        except UnicodeEncodeError:
            raise ReplyError("The chat holds text that is not valid Unicode.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ReplyError(f"{self._url} does not stream as OpenAI's API does.") from None
        if not finished:
            raise ReplyError("The stream ended before the reply did.")


def _piece(event: dict[str, Any]) -> Piece:
    if event.get("error"):
        raise _error(event["error"])
    choice = (event.get("choices") or [{}])[0]
    delta, tokens = choice.get("delta") or {}, (event.get("usage") or {}).get("completion_tokens")
    return Piece(
        text=str(delta.get("content") or ""),
        thinking=str(delta.get("reasoning_content") or delta.get("reasoning") or ""),
        finish_reason=choice.get("finish_reason"),
        tokens=None if tokens is None else int(tokens),
    )


def _refusal(response: httpx.Response) -> ReplyError:
    response.read()
    try:
        return _error(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        return ReplyError(f"The server answered {response.status_code}: {response.text[:500]}")


def _error(error: object) -> ReplyError:
    if isinstance(error, dict):
        return ReplyError(str(error.get("message", error)), error.get("code"))
    return ReplyError(str(error))
