import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import serving
from xpu_llm.bench.endpoint import Timing
from xpu_llm.bench.workloads import WORKLOADS
from xpu_llm.cli.main import main


def test_each_workload_counts_what_it_says():
    timings = [Timing(sent=10, first_token=12, last_token=20), Timing(sent=11, first_token=15, last_token=26)]
    assert {workload.name: workload.rate(workload.load, timings) for workload in WORKLOADS} == {
        "one user": 127 / 8,
        "prompt": 512 / 2,
        "long prompt": 2048 / 2,
        "long context": 63 / 8,
        "16 users": 16 * 128 / 16,
    }


@pytest.mark.slow
def test_against_real_servers(small_model, tmp_path, capsys):
    write_checkpoint(tmp_path, max_position_embeddings=4096)
    flags = [tmp_path, "--tokenizer", small_model, "--max-num-seqs", 16]
    with serving(*flags) as ours, serving(*flags) as peer:
        bench = ["bench", "--url", ours.url, "--peer-url", f"{peer.url}/v1", "--runs", "1"]
        assert main([*bench, "--vocab-size", "301", "--json"]) == 0
        results = json.loads(capsys.readouterr().out)["workloads"]
        assert [result["workload"] for result in results] == [workload.name for workload in WORKLOADS]
        for result in results:
            assert result["ratio"] == pytest.approx(result["runs"][ours.url][0] / result["runs"][peer.url][0])
        assert [result["workload"] for result in results if result["read_limit"]] == [
            "one user",
            "long context",
        ]

        assert main([*bench, "--vocab-size", "301", "--workload", "prompt"]) == 0
        assert "GB/s" in capsys.readouterr().out
        assert main(bench) == 1
        assert "outside the vocabulary" in capsys.readouterr().err
    assert main(bench) == 1
    assert "Cannot reach" in capsys.readouterr().err
