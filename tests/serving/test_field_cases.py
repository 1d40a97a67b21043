"""The failures that users of other servers have reported, each under the flags of its report."""

import asyncio
import itertools
import signal

import pytest

from tests.support import PROSE, SMALL_MODEL
from tests.support.servers import serving
from tests.support.streams import Stream, read_with_aiohttp, read_with_openai

IN_4_BITS = (SMALL_MODEL, "--load-in-low-bit", "sym_int4")
SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.95},
    {"temperature": 0.8, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
)
BODIES = [
    {"prompt": PROSE[37 * index : 37 * index + 90], "max_tokens": 60, "ignore_eos": True, "seed": index}
    | sampling
    for index, sampling in enumerate(2 * SAMPLINGS)
]
BODIES[5] |= {"stop": ["e t", ". "]}


def read_all(server, *disturbances, headers=None, bodies=BODIES):
    """All streams at once. Before each disturbance, 40 more pieces have come."""

    async def disturb():
        for disturbance in disturbances:
            due = sum(len(stream.pieces) for stream in streams) + 40
            while sum(len(stream.pieces) for stream in streams) < due:
                await asyncio.sleep(0.005)
            await asyncio.to_thread(disturbance)

    async def main():
        readers = itertools.cycle([read_with_aiohttp, read_with_openai, read_with_openai])
        reads = (
            read(server.url, *pair, headers) for read, *pair in zip(readers, bodies, streams, strict=False)
        )
        await asyncio.wait_for(asyncio.gather(disturb(), *reads), 300)

    streams = [Stream() for _ in bodies]
    asyncio.run(main())
    assert all(stream.finish_reason and not stream.error for stream in streams)
    return streams


def results(streams):
    return [stream.result for stream in streams]


@pytest.fixture(scope="module")
def undisturbed():
    with serving(*IN_4_BITS, "--no-async-scheduling", "--max-num-seqs", 1) as server:
        return results(read_all(server))


CASE_A = [
    "--block-size",
    "32",
    "--dtype",
    "float16",
    "--preemption-mode",
    "swap",
    "--disable-log-requests",
    "--max-model-len",
    "1024",
    "--max_num_batched_tokens",
    "10000",
    "--gpu-memory-utilization",
    "0.9",
]
ONE_CONTEXT = ("--num-gpu-blocks-override", 32)
MANY = 3 * BODIES  # they need twice that cache


@pytest.mark.parametrize(
    "more",
    [
        pytest.param(["--no-async-scheduling"], marks=pytest.mark.slow),
        ["--async-scheduling", "--swap-space", 0.002],
    ],
    ids=["roomy", "full"],
)
def test_case_a_swapping_under_many_streams(undisturbed, faults, more):
    with serving(*IN_4_BITS, *CASE_A, *ONE_CONTEXT, *more, *faults.flags, env=faults.env) as server:
        assert results(read_all(server, bodies=MANY)) == 3 * undisturbed
        assert faults.swapped_blocks > 0
        assert "Request" not in server.log


@pytest.mark.slow
def test_case_a_in_its_own_precision_keeps_what_was_sent():
    with serving(SMALL_MODEL, *CASE_A, *ONE_CONTEXT) as server:
        expected = results(read_all(server, bodies=MANY))
        assert results(read_all(server, server.kill_engine, bodies=MANY)) == expected


def test_case_b_one_request_id_for_all_under_overlap(undisturbed):
    flags = (
        "--gpu-memory-utilization=0.95 --load-format=safetensors --max-num-seqs=64 --seed=0 "
        "--served-model-name qwen3 --enable-auto-tool-choice --tool-call-parser hermes --async_scheduling"
    )
    with serving(
        *IN_4_BITS, *flags.split(), "--max-model-len", 128, "--num-gpu-blocks-override", 20
    ) as server:
        streams = read_all(server, headers={"X-Request-Id": "shared-7"})
        assert results(streams) == undisturbed
        assert {stream.request_id for stream in streams} == {"shared-7"}
        server.wait_for_log("Request shared-7: POST /v1/completions, 200", times=len(streams))


@pytest.mark.parametrize(
    "overlap", [pytest.param("--async-scheduling", marks=pytest.mark.slow), "--no-async-scheduling"]
)
def test_case_c_the_model_process_goes_away(undisturbed, overlap):
    with serving(*IN_4_BITS, overlap) as server:
        assert results(read_all(server, server.kill_engine, server.kill_engine)) == undisturbed
        server.wait_for_log("The engine process was killed", times=2)


@pytest.mark.slow
def test_case_d_a_hang(undisturbed, faults):
    def hang(cause):
        hung = server.engine
        cause()
        server.wait_for_health("no progress")
        server.wait_for_health("restarting")
        assert server.http.get("/live").status_code == 200
        server.wait_for_health("ok")
        assert not hung.is_running()

    flags = [
        "--trust-remote-code",
        "--dtype",
        "half",
        "--enforce-eager",
        "--max-model-len",
        "5000",
        "--step-timeout",
        "2",
    ]
    with serving(*IN_4_BITS, *flags, *faults.flags, env=faults.env) as server:
        streams = read_all(
            server,
            lambda: hang(lambda: faults.order("hang", once=True)),
            lambda: hang(lambda: server.engine.send_signal(signal.SIGSTOP)),
        )
        assert results(streams) == undisturbed
        server.wait_for_log("The engine hung")
        server.wait_for_log("stopped by a signal")
