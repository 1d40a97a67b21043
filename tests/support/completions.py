"""Requests for token ids, and the command line."""

import json
import subprocess
import sys

GREEDY = {
    "prompt": [5, 6, 7],
    "temperature": 0,
    "max_tokens": 8,
    "ignore_eos": True,
    "return_token_ids": True,
}


def complete(server, **body):
    response = server.http.post("/v1/completions", json=GREEDY | {"logprobs": 0} | body)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice["token_ids"], [score for score in choice["logprobs"]["token_logprobs"] if score is not None]


def streamed(server, meanwhile, **body):
    """`meanwhile` is called after the first token."""
    with server.http.stream("POST", "/v1/completions", json=GREEDY | {"stream": True} | body) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(events)
        meanwhile()
        return [token for event in (first, *events) for token in event["choices"][0]["token_ids"]]


def command(*words, env=None):
    program = [sys.executable, "-c", "import sys, xpu_llm.cli.main as m; sys.exit(m.main())"]
    return subprocess.run([*program, *map(str, words)], capture_output=True, text=True, env=env)
