"""`python -m xpu_llm.serve` is `xpu-llm serve`."""

import sys

from xpu_llm.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
