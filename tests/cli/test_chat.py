"""`xpu-llm chat` as a process: with a model, and with a scripted server for what a model will not do."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support import SMALL_MODEL
from tests.support.servers import ON_THE_CPU, serving, wait_for
from xpu_llm.cli.main import main

MAIN = "import sys; from xpu_llm.cli.main import main; status = main(); assert 'torch' not in sys.modules"
CHAT = (sys.executable, "-c", f"{MAIN}; sys.exit(status)", "chat")
MODEL = (SMALL_MODEL, *ON_THE_CPU, "--load_in_low_bit", "sym_int4", "--max-model-len", "128")
UNTIL_THE_CLIENT_LEAVES = object()
STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
FULL = {"message": "This model's maximum context length is 8 tokens.", "code": "context_length_exceeded"}


def says(text, field="content"):
    return {"choices": [{"delta": {field: text}}]}


class Scripted(BaseHTTPRequestHandler):
    """Each of the server's `replies` is a list of events, or the error of a 400."""

    def do_GET(self):
        self._begin(200, {"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.authorization = self.headers["Authorization"]
        if isinstance(reply := self.server.replies.pop(0), dict):
            return self._begin(400, {"error": reply})
        self._begin(200)
        for event in reply:
            if event is UNTIL_THE_CLIENT_LEAVES:
                self.rfile.read()
            else:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def _begin(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def chat(*words, lines="", env=None):
    result = subprocess.run(
        [*CHAT, *words], input=lines, capture_output=True, errors="surrogateescape", timeout=300, env=env
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def contents(request):
    return [message["content"] for message in request["messages"]]


@contextmanager
def on_a_terminal(*words):
    """Yields the process, and a function that types keys and waits for words."""
    ours, theirs = pty.openpty()
    as_a_login = "env", "--default-signal", "setsid", "--ctty"  # a run under nohup ignores the hang-up
    process = subprocess.Popen([*as_a_login, *CHAT, *words], stdin=theirs, stdout=theirs, stderr=theirs)

    def type_and_see(keys, expected):
        os.write(ours, keys.encode())
        shown = b""
        while not re.search(expected.encode(), shown, re.DOTALL):
            assert select.select([ours], [], [], 120)[0], shown
            shown += os.read(ours, 1 << 16)
        # A key that arrives before the chat waits for it may meet the terminal in another mode.
        wait_for(lambda: psutil.Process(process.pid).status() != psutil.STATUS_RUNNING)

    try:
        yield process, type_and_see
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_history_settings_and_commands(scripted):
    usage = {"choices": [], "usage": {"completion_tokens": 7}}
    scripted.replies = [[says("A"), says("a"), STOP, usage], [says("B"), STOP], [says("C"), STOP]]
    result = chat(
        *(f"{scripted.url}/v1", "--model", "second", "--system", "S", "--temperature", "0", "--max_tokens=9"),
        lines="one\n\n/typo\n/etc/\udcff\n/clear\nthree\n/exit\nunread\n",
        env=os.environ | {"XPU_LLM_API_KEY": "secret"},
    )
    assert (result.returncode, result.stdout) == (0, "Aa\nB\nC\n")
    assert re.match(r"7 tokens, [\d.]+ tokens/s", result.stderr)
    assert list(map(contents, scripted.requests)) == [
        ["S", "one"],
        ["S", "one", "Aa", "/etc/\ufffd"],
        ["S", "three"],
    ]
    assert scripted.requests[0].items() >= {"model": "second", "temperature": 0, "max_tokens": 9}.items()
    assert scripted.authorization == "Bearer secret"


def test_thinking_is_apart_and_escapes_are_harmless(scripted):
    scripted.replies = [
        [says("hm\x1b[2J", "reasoning_content"), says("a\x1b"), says("]0;x\x07\x9b1m\r\tb"), STOP],
        {"message": "\x1b[31m"},
    ]
    result = chat("--url", scripted.url, lines="one\ntwo")
    assert result.stdout == "a\\x1b]0;x\\x07\\x9b1m\tb\n"
    assert result.stderr.startswith("Thinking:\nhm\\x1b[2J\n")
    assert "\x1b" not in result.stderr
    assert "hm" not in json.dumps(scripted.requests[1])


def test_failures_are_told_and_lose_no_history(scripted):
    died = {"error": {"message": "The engine died."}}
    scripted.replies = [[says("A"), STOP], FULL, [says("B"), died], [], [["odd"]], [says("C"), STOP]]
    result = chat(scripted.url, lines="1\n2\n3\n4\n5\n6\n")
    assert result.returncode == 1
    for words in ("is 8 tokens", "/clear", "The engine died.", "ended before", "does not stream"):
        assert words in result.stderr
    assert contents(scripted.requests[-1]) == ["1", "A", "3", "B", "6"]


def test_ctrl_c_stops_the_reply_and_not_the_chat(scripted):
    scripted.replies = [[says("Once"), UNTIL_THE_CLIENT_LEAVES], [says("Twice"), STOP]]
    with on_a_terminal(scripted.url) as (process, type_and_see):
        type_and_see("", "> ")
        type_and_see("one\n", "Once")
        type_and_see("\x03", "Stopped.*> ")
        type_and_see("\x03", "ends the chat.*> ")
        type_and_see("two\n", "Twice.*tokens/s.*> ")
        type_and_see("\x04", "")
        assert process.wait(30) == 0
    assert contents(scripted.requests[1]) == ["one", "Once", "two"]


def test_mistakes(scripted, capsys):
    for words, told in [
        ([scripted.url, "--dtype", "float32"], "--dtype is for starting a model"),
        (["--url", scripted.url, "--port", "1"], "--url"),
        ([scripted.url, "--temprature", "1"], "Did you mean --temperature?"),
        ([scripted.url, "--api-key", "é"], "ASCII"),
    ]:
        assert main(["chat", *words]) == 2
        assert told in capsys.readouterr().err


def test_a_refusal_keeps_its_message_and_status(small_model):
    result = chat(*MODEL, "--memory-limit", "64MiB")
    assert result.returncode == 3
    assert result.stderr.startswith("Refused: ")


def test_a_model_answers_until_its_context_is_full(small_model):
    question = "What is the capital of France?\n"
    lines = f"{question}{'many words ' * 100}\n/clear\n{question}"
    result = chat(*MODEL, "--temperature", "0", "--max-tokens", "1000", lines=lines)
    assert "Paris" in result.stdout
    assert result.stdout == 2 * result.stdout[: len(result.stdout) // 2]
    assert result.stderr.count("tokens/s") == 2
    assert "The context is full" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP, None])
def test_its_own_server_outlives_ctrl_c_and_ends_with_it(small_model, number):
    with on_a_terminal(*MODEL, "--max-tokens", "4") as (process, type_and_see):
        type_and_see("", "Chatting.*> ")
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(family) == 2
        type_and_see("\x03", "ends the chat.*> ")
        type_and_see("Tell a long story.\n", "Cut off by --max-tokens.*> ")
        if number is None:
            type_and_see("/exit\n", "")
        else:
            process.send_signal(number)
        process.wait(30)
        _, left = psutil.wait_procs(family, 15)
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


@pytest.mark.slow
def test_a_running_server_with_a_key(small_model):
    with serving(*MODEL, "--api-key", "secret") as server:
        refused = chat(server.url, lines="Hello\n")
        assert refused.returncode == 1
        assert "API key" in refused.stderr
        assert "tokens/s" in chat(server.url, "--api-key", "secret", "--max-tokens=4", lines="Hello\n").stderr
    assert "Is the server running?" in chat(server.url).stderr
