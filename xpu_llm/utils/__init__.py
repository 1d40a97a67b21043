"""Under the names of `ipex_llm.utils`."""

from xpu_llm.utils.benchmark_util import BenchmarkWrapper

__all__ = ["BenchmarkWrapper"]
