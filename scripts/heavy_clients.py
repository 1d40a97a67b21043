"""Clients that ask much of a server, or stall. The soak, the memory check and the tests share them.

Each is a context manager over open connections. Its clients leave when the block ends.
"""

import json
import random
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

ENDLESS = {"max_tokens": 1_000_000, "ignore_eos": True}
LOOP_WORD = "Loop!"
# ChatML, but for a message with that word.
LOOPING_TEMPLATE = (
    "{% for m in messages %}{% if m.content == '" + LOOP_WORD + "' %}"
    "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
# Each is under a megabyte, and would take a hundred times that as objects or as errors.
COSTLY_BODIES = [
    ("/detokenize", {"tokens": [-100] * 200_000}),
    ("/detokenize", {"tokens": [49151] * 170_000}),
    ("/tokenize", {"prompt": "1" * 1_000_000, "return_token_strs": True}),
    ("/tokenize", {"messages": [{"role": "user", "content": "\U0001f642<|im_end|>" + "a<" * 480_000}]}),
    ("/tokenize", {"messages": [{"role": "user", "content": ""}] * 11_000}),
    ("/v1/completions", {"prompt": "a", "logit_bias": {f"x{id}": 200 for id in range(50_000)}}),
    ("/v1/completions", {"prompt": "a", "stop": [0] * 280_000}),
    ("/v1/completions", {"prompt": [[]] * 300_000}),
    ("/v1/chat/completions", {"messages": [{}] * 300_000}),
    ("/v1/chat/completions", {"messages": [{}] * 16_000}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": ["a"] * 240_000}]}),
    ("/v1/messages", {"messages": [{"role": "user", "content": [0] * 280_000}]}),
    ("/v1/responses", {"input": [{"role": "user", "content": "a"}] * 11_000}),
    ("/v1/responses", {"input": [0] * 280_000}),
]


def request_bytes(path: str, body: object, unsent: int = 0) -> bytes:
    content = json.dumps(body, separators=(",", ":")).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content) + unsent}\r\n\r\n".encode() + content


@contextmanager
def connections(url: str, requests: Iterable[bytes]) -> Iterator[list[socket.socket]]:
    """Each sends as much of its request as the server and the kernel take at once, and reads nothing."""
    address = urlsplit(url)
    with ExitStack() as stack:
        opened = []
        for request in requests:
            opened.append(connection := stack.enter_context(socket.socket()))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
            connection.connect((address.hostname, address.port))
            connection.settimeout(0.02)
            with suppress(OSError):
                connection.sendall(request)
            connection.settimeout(600)
        yield opened


def idle(url: str, count: int = 300):
    return connections(url, [b""] * count)


def stalled_uploads(url: str, count: int = 300):
    return connections(url, [request_bytes("/v1/completions", {"prompt": "a" * 1_000_000}, unsent=1)] * count)


def costly_bodies(url: str):
    return connections(url, (request_bytes(*request) for request in COSTLY_BODIES))


def scored_batch(prompts: int, tokens: int) -> dict:
    batch = [random.Random(seed).choices(range(100, 300), k=tokens) for seed in range(prompts)]
    return {"prompt": batch, "echo": True, "logprobs": 20, "max_tokens": 1}


def scored_batches(url: str):
    return connections(url, [request_bytes("/v1/completions", scored_batch(32, 500))] * 2)


def unread_replies(url: str, count: int = 4):
    body = ENDLESS | {"prompt": [1], "n": 16, "logprobs": 20, "stream": True}
    return connections(url, [request_bytes("/v1/completions", body)] * count)


def many_choices(url: str):
    return connections(url, [request_bytes("/v1/completions", ENDLESS | {"prompt": [1], "n": 256})])


def new_grammars(url: str, count: int = 200):
    """Each is new to the server, and slow to compile."""
    first = random.randrange(1 << 30)
    schemas = ({"enum": [f"{first + at}-{number}" for number in range(1500)]} for at in range(count))
    bodies = (ENDLESS | {"prompt": [1], "structured_outputs": {"json": schema}} for schema in schemas)
    return connections(url, (request_bytes("/v1/completions", body) for body in bodies))


def looping_chats(url: str, count: int = 50):
    """For a server with LOOPING_TEMPLATE."""
    body = {"messages": [{"role": "user", "content": LOOP_WORD}]}
    return connections(url, [request_bytes("/v1/chat/completions", body)] * count)


CROWDS = [
    idle,
    stalled_uploads,
    costly_bodies,
    scored_batches,
    unread_replies,
    many_choices,
    new_grammars,
    looping_chats,
]
