"""What a command line of `serve` starts, in the test's own process."""

import torch

from tests.support.engines import ids, run_requests
from tests.support.lowbit import IDS, logits
from tests.support.plans import parse
from xpu_llm.engine.core import Engine
from xpu_llm.engine.runner import Runner
from xpu_llm.ipc.messages import EngineRequest
from xpu_llm.ipc.worker_health import WorkerHealth
from xpu_llm.launch.start import checked_plan
from xpu_llm.launch.worker_configs import first_configs

SMALL_RUN = "--device cpu --threads 1 --max-model-len 64 --max-num-seqs 1 --num-gpu-blocks-override 8"
PROMPT = [5, 6, 7]


def configs_for(words):
    checked = checked_plan(options := parse(f"{SMALL_RUN} {words}"))
    return first_configs(options, checked.plan, checked.placement)


def runner_for(config, on_loading=lambda share: None):
    threads = torch.get_num_threads()
    try:
        return Runner(config, WorkerHealth(), on_loading)
    finally:
        torch.set_num_threads(threads)


def served_tokens(words):
    (config,) = configs_for(words)
    return ids(run_requests(Engine(config, runner_for(config)), [EngineRequest(PROMPT, 8)])[0].generated)


def served_error(words, model):
    """The typical difference of its log-probabilities from those of a model of transformers'."""
    (config,), tokens = configs_for(words), IDS[:1]
    request = EngineRequest(tokens[0].tolist(), 0, top_logprobs=0, scores_prompt=True)
    (result,) = run_requests(Engine(config, runner_for(config)), [request])
    expected = logits(model, tokens)[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    return float((torch.tensor([token.logprob for token in result.scored]) - expected).abs().median())


def generated_tokens(model):
    """By a model of transformers', for the same prompt."""
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
    return tokens[0, len(PROMPT) :].tolist()


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }
