import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support.plans import SHAPES, write_config
from tests.support.servers import serving
from xpu_llm.cli.main import main

COMMAND = str(Path(sys.executable).with_name("xpu-llm"))
QWEN = "Qwen2.5-7B-Instruct"


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(config, words=""):
        status = main(["plan", "--model", str(write_config(tmp_path, config)), *shlex.split(words)])
        output = capsys.readouterr()
        return status, output.out + output.err

    return plan


@pytest.mark.parametrize("model", SHAPES)
@pytest.mark.parametrize("device", ["cpu", "arc-b580", "h100-80gb"])
def test_the_json_adds_up_whether_or_not_the_run_fits(plan, model, device):
    status, output = plan(model, f"--device {device} --json")
    result = json.loads(output)
    sizes = result["per_device"]
    assert status == (0 if result["fits"] else 3)
    assert result["fits"] == (sizes["peak_bytes"] <= sizes["budget_bytes"])
    assert sizes["peak_bytes"] == sum(
        sizes[f"{part}_bytes"] for part in ("weights", "kv_cache", "activations", "reserve")
    )
    assert sizes["loading_peak_bytes"] <= sizes["peak_bytes"]
    assert 0 < sizes["kv_cache_bytes"] <= result["kv_bytes_per_token"] * result["kv_tokens"]
    assert device == "cpu" or bool(result["suggestions"]) != result["fits"]


def test_a_refusal_in_words(plan):
    status, output = plan(QWEN, "--device arc-b580")
    assert status == 3
    assert re.search(r"bfloat16 needs 14.* on Arc B580, which offers 10\.20 GiB \(90% of 11\.33", output)
    assert re.search(r"\[#+\]#+", output)
    assert output.index("--load-in-low-bit sym_int8") < output.index("--tensor-parallel-size 2")


def test_the_bar_is_coloured_only_for_a_terminal(plan, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    plain = plan(QWEN, "--device h200")[1]
    monkeypatch.setenv("FORCE_COLOR", "1")
    coloured = plan(QWEN, "--device h200")[1]
    assert re.sub("\x1b.*?m", "", coloured) == plain != coloured


def test_the_printed_command_serves_the_printed_plan(small_model, capsys):
    words = "--load_in_low sym_int4 --context 300 --memory-limit 0.75GiB --no-enable-prefix --api-key hush"
    assert main(["plan", str(small_model / "config.json"), *words.split()]) == 0
    output = capsys.readouterr().out
    assert "hush" not in output
    _, *command = shlex.split(re.search("^xpu-llm serve .*", output, re.MULTILINE)[0])
    assert "--no-enable-prefix-caching" in command
    with serving(command=[COMMAND, *command]) as server:
        for pattern in ("Fits: .*", "The KV cache holds .*"):
            assert re.search(pattern, output)[0] in server.log


def test_users_without_a_device_lists_gpus(plan):
    status, output = plan(QWEN, "--users 16 --context 8192")
    assert (status, "1 x arc-pro-b60" in output, "estimates" in output) == (0, True, True)
    for option in json.loads(plan(QWEN, "--users 16 --context 8192 --json")[1])["options"][:3]:
        assert plan(QWEN, f"--users 16 {shlex.join(option['flags'])}")[0] == 0
    assert plan(QWEN, "--users 100000 --context 32768")[0] == 3


@pytest.mark.parametrize(
    ("change", "words", "cause"),
    [
        ({"hidden_size": None}, "", "has no hidden_size"),
        ({"intermediate_size": -5}, "", "intermediate_size must be"),
        ({"quantization_config": {"quant_method": "exl2"}}, "", "'exl2' is not supported. Known: gptq"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            "--quantization gptq",
            "contradicts the checkpoint",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "--load-in-low-bit nf4", "already quantized"),
        ({}, "--quantization awq", "not quantized"),
        ({}, "--device arc-b850", "Did you mean arc-b580"),
        ({}, "--max-model-len 0", "--max-model-len"),
        ({}, "--users=-1", "--users"),
        ({}, "--card-memory 0", "--card-memory"),
        ({}, "--gpu-memory-utilization 1.5", "up to 1"),
        ({}, "--swap-space=-1", "--swap-space"),
        ({}, "--html /nowhere/plan.html", "Cannot write"),
    ],
)
def test_bad_input_exits_2_with_its_cause(plan, change, words, cause):
    status, output = plan(SHAPES[QWEN] | change, words)
    assert (status, cause in output) == (2, True), output


def test_planning_imports_nothing_heavy(tmp_path):
    command = [
        sys.executable,
        "-X",
        "importtime",
        COMMAND,
        "plan",
        write_config(tmp_path, QWEN),
        "--device",
        "h200",
    ]
    imported = set(
        re.findall(r"\| +(\w+)$", subprocess.run(command, capture_output=True, text=True).stderr, re.M)
    )
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "transformers", "huggingface_hub", "fastapi", "jinja2", "rich"}


@pytest.fixture
def hub(tmp_path):
    """Runs a command against a stand-in for the hub, which knows one config and notes what is asked of it."""
    asked, config = [], json.dumps(SHAPES["Meta-Llama-3-70B-Instruct"]).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            known = self.path.startswith("/team/open/") and self.path.endswith("/config.json")
            self.send_response(200 if known else 401 if "gated" in self.path else 404)
            headers = {
                "X-Error-Code": "GatedRepo" if "gated" in self.path else "RepoNotFound",
                "Content-Length": 0,
            }
            if known:
                headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": len(config)}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(config if known and self.command == "GET" else b"")

        do_HEAD = do_GET

    def run(*words):
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env.pop("HF_HUB_OFFLINE", None)
        result = subprocess.run([COMMAND, *words], capture_output=True, text=True, env=env, timeout=120)
        assert "Traceback" not in result.stderr, result.stderr
        return result.returncode, result.stderr, asked

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield run
        server.shutdown()


def test_a_gated_or_misspelled_model_exits_2(hub):
    for name, cause in (("team/gated", "hf auth login"), ("team/opne", "no such folder or hub model")):
        status, message, _ = hub("plan", name)
        assert (status, cause in message) == (2, True), message


def test_serve_refuses_before_it_asks_for_any_weight(hub):
    status, message, asked = hub("serve", "team/open", "--port", "0", "--memory-limit", "2GiB")
    assert (status, "Refused" in message) == (3, True), message
    names = {path.rpartition("/")[2] for path in asked if path.startswith("/team")}
    assert names == {"config.json", "adapter_config.json"}


HOSTILE_NAME = "<img src=x onerror=\"document.title='ran'\">&amp;"


@pytest.fixture
def page(tmp_path):
    folder = tmp_path / HOSTILE_NAME
    folder.mkdir()
    write_config(folder, QWEN)
    assert main(["plan", str(folder), "--device", "arc-b580", "--html", str(tmp_path / "plan.html")]) == 3
    return tmp_path / "plan.html"


def test_the_page_is_self_contained_and_names_stay_text(page):
    assert not re.search(r"<(img|script|link)|https?:|url\(", page.read_text())
    assert "&lt;img src=x" in page.read_text()


@pytest.mark.slow
def test_the_page_in_chromium(page):
    # The page itself may run no script, so a frame around it reports what the browser laid out.
    (
        page.parent / "frame.html"
    ).write_text("""<iframe src="plan.html" width="900" height="1500"></iframe><script>
    onload = () => {
        const all = selector => [...frames[0].document.querySelectorAll(selector)];
        const boxes = selector => all(selector).map(node => node.getBoundingClientRect().toJSON());
        document.body.textContent = encodeURIComponent(JSON.stringify({
            heading: all("h1")[0].textContent, images: all("img").length, bar: boxes(".bar div"),
            budget: boxes(".bar b")[0].right, charts: boxes("svg"), dots: boxes("circle")}));
    }</script>""")
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={page.parent / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    dom = subprocess.run(
        [browser, *flags, (page.parent / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(unquote(re.search("<body>(.*)</body>", dom.stdout)[1]))
    assert (seen["heading"].endswith(HOSTILE_NAME), seen["images"]) == (True, 0)
    weights = seen["bar"][0]
    assert (seen["budget"] - weights["left"]) / weights["width"] == pytest.approx(10.2 / 14.19, abs=0.01)
    for chart in seen["charts"]:
        assert (
            sum(chart["top"] <= dot["top"] and dot["bottom"] <= chart["bottom"] for dot in seen["dots"]) >= 10
        )
    assert len(seen["charts"]) == 2
