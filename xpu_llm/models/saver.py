"""Saves a loaded decoder under its checkpoint's names, as the Python API would have saved it."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from xpu_llm.backends.interface import Backend, Matrix
from xpu_llm.models.decoder import Decoder
from xpu_llm.models.loader import Part
from xpu_llm.models.names import checkpoint_names
from xpu_llm.models.saved_file import matrix_entry, plain_entry, replacing_files, write_weights
from xpu_llm.spec.formats import Precision, StoredFormats
from xpu_llm.spec.model import ModelSpec
from xpu_llm.spec.saved_model import WEIGHTS_FILE, describe_model


def save_decoder(
    folder: Path,
    model: ModelSpec,
    precision: Precision,
    parts: Sequence[Part],
    decoder: Decoder,
    backend: Backend,
    config_path: Path,
    side_files: Sequence[Path],
) -> None:
    def unpack(matrix: Matrix, rows: slice) -> Tensor:
        backend.progress.value += 1
        return backend.unpack(matrix, rows)

    entries, vectors = {}, {}
    for part in parts:
        name, rows = part.weight.buffer_name, range(part.first_row, part.first_row + part.rows)
        if part.weight.format is None:
            vectors[part.name] = decoder.tensors[name][rows.start : rows.stop].cpu()
        else:
            entries[part.name] = matrix_entry(decoder.matrices[name], rows, unpack)
    # The Python API computes in the type of these vectors. The config may have named a narrower one.
    is_exact = all(torch.equal(v.to(getattr(torch, model.dtype)).float(), v) for v in vectors.values())
    dtype = model.dtype if is_exact else "float32"
    entries |= {name: plain_entry(vector.to(getattr(torch, dtype))) for name, vector in vectors.items()}
    embedding, head = checkpoint_names("embedding", None, tied_head=True)
    config = json.loads(config_path.read_bytes()) | {
        "dtype": dtype,
        "quantization_config": describe_model(StoredFormats(precision.layers, precision.vocabulary), []),
    }
    config.pop("torch_dtype", None)
    with replacing_files(folder) as staging:
        write_weights(staging / WEIGHTS_FILE, entries, {head: embedding} if model.tied_head else {})
        (staging / "config.json").write_text(json.dumps(config, indent=2))
        for path in side_files:
            shutil.copyfile(path, staging / path.name)
