"""How a backend keeps a matrix. The default is the format's canonical bytes."""

import torch
from torch import Tensor

from xpu_llm.backends.ops import Matrix
from xpu_llm.quant.codecs import codec


class WeightLayout:
    def pack(self, matrix: Matrix, first_row: int, encoded: Tensor) -> None:
        """Stores rows that are given in the format's canonical bytes."""
        matrix.storage.view(matrix.rows, -1)[first_row : first_row + len(encoded)] = encoded

    def unpack(self, matrix: Matrix, rows: slice = slice(None)) -> Tensor:
        """The canonical bytes that were packed, in the host's memory."""
        return matrix.storage.view(matrix.rows, -1)[rows]

    def expand(self, matrix: Matrix, rows: slice | Tensor) -> Tensor:
        """Some rows as floats, where the matrix is. They may be a view of it."""
        strips = [rows] if isinstance(rows, slice) else [slice(row, row + 1) for row in rows.tolist()]
        encoded = torch.cat([self.unpack(matrix, strip) for strip in strips])
        return matrix.scaled(codec(matrix.format).dequantize(encoded, matrix.columns), strips[0])
