"""Runs `xpu-llm bench` on a published model's shape with random weights. Other flags go to the server."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from real_shapes import SHAPES, TOKENIZER, dummy_flags
from servers import OURS

from xpu_llm.cli import bench


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--layers", type=int, help="default: all")
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--workload", action="append", help="default: all")
    options, server_flags = parser.parse_known_args()
    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *OURS,
            *dummy_flags(Path(folder), options.shape, options.tokenizer, **changes),
        ]
        command += ["--load-in-low-bit", "sym_int4", "--max-model-len", "4096", "--max-num-seqs", "16"]
        command += ["--disable-log-requests", "--port", "0", *server_flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stdout:
                    print(line, end="", flush=True)
                    if ready := re.search(r"Ready on (\S+)", line):
                        return bench.run(
                            [ready[1], *(f"--workload={name}" for name in options.workload or ())]
                        )
                return server.wait()
            finally:
                server.kill()


if __name__ == "__main__":
    sys.exit(main())
