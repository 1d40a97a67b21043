"""Two strict readers of streams. Each raises if a stream is cut."""

import json
from dataclasses import dataclass, field

import aiohttp
import openai


@dataclass
class Stream:
    pieces: list = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    request_id: str | None = None

    @property
    def result(self):
        return "".join(self.pieces), self.finish_reason, self.error


async def read_with_aiohttp(url, body, stream, headers=None):
    """As the benchmark client of vLLM does: every line that is not blank must be JSON, or [DONE]."""
    body = {"best_of": 1, "logprobs": None, "stream": True, **body}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as session,
        session.post(f"{url}/v1/completions", json=body, headers=headers, raise_for_status=True) as response,
    ):
        stream.request_id, done = response.headers["X-Request-Id"], False
        async for line in response.content:
            if not (text := line.strip().decode().removeprefix("data: ")):
                continue
            assert not done
            if done := text == "[DONE]":
                continue
            if "error" in (event := json.loads(text)):
                stream.error = event["error"]["message"]
            else:
                assert (stream.finish_reason, stream.error) == (None, None)
                stream.pieces.append(event["choices"][0]["text"])
                stream.finish_reason = event["choices"][0]["finish_reason"]
        assert done


async def read_with_openai(url, body, stream, headers=None):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        chunks = await client.completions.create(
            model="", prompt="", stream=True, extra_body=body, extra_headers=headers
        )
        stream.request_id = chunks.response.headers["X-Request-Id"]
        try:
            async for chunk in chunks:
                stream.pieces.append(chunk.choices[0].text)
                stream.finish_reason = chunk.choices[0].finish_reason
        except openai.APIConnectionError:
            raise
        except openai.APIError as error:
            stream.error = error.message
