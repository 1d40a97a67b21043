"""Matmuls outside an engine, for torch modules: any row count, and results that the caller keeps."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from xpu_llm.backends.layout import WeightLayout
from xpu_llm.backends.ops import Matrix
from xpu_llm.quant.formats import WeightFormat
from xpu_llm.spec.backends import BackendTraits


class Standalone(WeightLayout, ABC):
    """For one device. Any thread may call it."""

    traits: BackendTraits

    def empty_matrix(self, format: WeightFormat, rows: int, columns: int) -> Matrix:
        return Matrix(self._allocate(self.traits.matrix_bytes(format, rows, columns)), format, rows, columns)

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """As torch's, in the type of `x`, which is not empty and has the weight's width."""

    @abstractmethod
    def embed(self, token_ids: Tensor, table: Matrix, dtype: torch.dtype) -> Tensor:
        """A row for each id of a vector. The table must have them all."""

    @abstractmethod
    def _allocate(self, size: int) -> Tensor: ...
