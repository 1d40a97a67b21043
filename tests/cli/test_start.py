"""Starts that must fail do so with a message, the right status, and no traceback."""

import re
import socket

from tests.support.checkpoints import linked_copy
from tests.support.servers import failed_start, serving


def test_a_refusal_names_settings_that_then_start(small_model):
    flags = [small_model, "--dtype", "float32", "--max-model-len", 8192, "--memory-limit", "1GiB"]
    status, message = failed_start(*flags)
    assert status == 3
    assert re.search(r"needs 1\.\d+ GiB.*1\.00 GiB", message)
    suggested = re.findall(r"^  (--\S+ \S+)", message, re.MULTILINE)
    assert {flag.split()[0] for flag in suggested} == {
        "--memory-limit",
        "--max-model-len",
        "--kv-cache-dtype",
        "--load-in-low-bit",
    }
    with serving(*flags, *suggested[-1].split()) as server:
        assert server.peak_bytes <= 1 << 30


def test_overcommitting_starts_with_a_warning(small_model):
    flags = [small_model, "--memory-limit", "100MiB"]
    assert failed_start(*flags)[0] == 3
    with serving(*flags, "--allow-overcommit") as server:
        assert re.search(r"Warning: .* needs .* allows 100 MiB", server.log)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200


def test_bad_input_exits_2(small_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            ([], "Name a model"),
            (["./nowhere"], "does not exist"),
            ([small_model, "--device", "xpu"], "xpu"),
            ([small_model, "-tp", 10], "9 heads"),
            ([small_model, "--backend", "nothing"], "cpu, cuda, opencl"),
            ([small_model, "--port", taken.getsockname()[1]], "already in use"),
            ([small_model, "--chat-template", "nowhere.jinja"], "nowhere.jinja"),
        ):
            status, message = failed_start(*flags)
            assert (status, cause in message) == (2, True), message


def test_a_damaged_folder_exits_2(small_model, tmp_path):
    for name, cause in (
        ("model.safetensors", "cut off"),
        ("tokenizer.json", "tokenizer.json is not valid JSON"),
    ):
        folder = linked_copy(small_model, tmp_path / name)
        (folder / name).unlink()
        with (small_model / name).open("rb") as original:
            (folder / name).write_bytes(original.read(100_000))
        status, message = failed_start(folder)
        assert (status, cause in message) == (2, True), message


def test_dummy_weights_need_no_weight_file(small_model, tmp_path):
    (linked_copy(small_model, tmp_path) / "model.safetensors").unlink()
    with serving(
        tmp_path, "--load-format", "dummy", "--max-model-len", 64, "--backend", "reference"
    ) as server:
        reply = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2, "ignore_eos": True})
        assert reply.json()["usage"]["completion_tokens"] == 2


def test_json_files_saved_on_windows_serve_as_usual(small_model, tmp_path):
    for path in linked_copy(small_model, tmp_path).glob("*.json"):
        content = path.read_bytes().replace(b"\n", b"\r\n")
        path.unlink()
        path.write_bytes(b"\xef\xbb\xbf" + content)
    with serving(tmp_path, "--max-model-len", 128) as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.client.chat.completions.create(model=str(tmp_path), messages=messages, temperature=0)
        assert "Paris" in reply.choices[0].message.content
