"""Other people's clients against real servers. scripts/check-clients makes their environment."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from langchain_openai import ChatOpenAI

from scripts.clients.shared import QUESTION, SERVE, Weather
from tests.pooling.shared import MINI_LM
from tests.support import PROSE, SMALL_MODEL
from tests.support.servers import serving


def run(program, *words, cwd):
    command = [Path(sys.executable).with_name(program), *map(str, words)]
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(server, responses):
    settings = {"temperature": 0, "max_tokens": 60, "use_responses_api": responses}
    llm = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model=SMALL_MODEL, **settings)
    reply = llm.invoke(QUESTION)
    assert "Paris" in reply.text
    assert reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.text for chunk in llm.stream(QUESTION)) == reply.text
    assert isinstance(llm.with_structured_output(Weather).invoke(QUESTION), Weather)
    asking = llm.bind_tools([Weather], tool_choice="Weather").invoke(QUESTION)
    (call,) = asking.tool_calls
    assert Weather(**call["args"])
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
    assert llm.bind_tools([Weather]).invoke([QUESTION, asking, result]).content


def test_guidellm(server, tmp_path):
    words = f"--backend kind=openai_http,target={server.url} --profile kind=concurrent,streams=4"
    words += " --data kind=synthetic_text,prompt_tokens=64,output_tokens=16"
    words += " --constraint kind=max_requests,count=12"
    run("guidellm", "run", *words.split(), "--output", "kind=json,path=report.json", cwd=tmp_path)
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [16] * 12


def test_lm_eval_scores_as_its_transformers_backend(server, tmp_path):
    words = PROSE.split()
    with open(tmp_path / "data.jsonl", "w") as data:
        for at in range(6, len(words) - 4, 2):
            choices = [" ".join(words[start : start + 2]) for start in (at, at + 2, at - 5)]
            print(json.dumps({"text": " ".join(words[:at]), "choices": choices}), file=data)
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    shared |= {"test_split": "test", "doc_to_text": "text"}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "{{choices[0]}}",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False, "temperature": 0},
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))

    def evaluate(model, settings):
        words = f"--tasks pick,write --include_path . --output_path {model}"
        words += " --log_samples --batch_size 4 --device cpu"
        run("lm_eval", "--model", model, "--model_args", settings, *words.split(), cwd=tmp_path)
        (results,) = (tmp_path / model).rglob("results*.json")
        logits_requests, texts = (
            [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
            for path in sorted((tmp_path / model).rglob("samples*"))
        )
        return (
            json.loads(results.read_text())["results"],
            [float(score) for logits_request in logits_requests for score, _ in logits_request],
            texts,
        )

    theirs = evaluate("hf", f"pretrained={SMALL_MODEL},dtype=float32")
    ours = evaluate(
        "local-completions", f"model={SMALL_MODEL},base_url={server.url}/v1/completions,max_length=1024"
    )
    print(ours[0], max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)))
    assert ours[0] == theirs[0]
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3)
    assert ours[2] == theirs[2]


def test_schemathesis_finds_no_server_error(tmp_path):
    """A random model with a short context, so that many requests run quickly."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 49152} | sizes))
    random = {"model": str(tmp_path), "load-format": "dummy", "tokenizer": SMALL_MODEL}
    models = [random | {"served-model-name": "m"}, {"model": MINI_LM, "served-model-name": "embedding"}]
    (tmp_path / "models.yaml").write_text(json.dumps({"max-model-len": 256, "models": models}))
    with serving("--config", tmp_path / "models.yaml", command=SERVE) as server:
        # Without this, nearly every request would end at the model's name.
        document = server.http.get("/openapi.json").json()
        for name, schema in document["components"]["schemas"].items():
            if "model" in schema.get("properties", ()):
                schema["properties"]["model"] = {
                    "const": "embedding" if re.search("Embed|Score|Rerank", name) else "m"
                }
            if "keep_alive" in schema.get("properties", ()):  # or the engine would load for every request
                schema["properties"]["keep_alive"] = {"const": -1}
            if "n" in schema.get("properties", ()):
                schema["properties"]["n"]["maximum"] = 2
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        words = "--checks not_a_server_error --max-examples 200 --seed 1"
        words += " --request-timeout 120 --suppress-health-check all"
        print(run("schemathesis", "run", "openapi.json", "--url", server.url, *words.split(), cwd=tmp_path))
        assert "Traceback" not in server.log
        assert "Restarting" not in server.log
