"""From the CPU's layout of a matrix to ours, for offloaded experts that are streamed."""

from xpu_llm.backends.cpu.packing import lane_bytes
from xpu_llm.backends.opencl.lowering.launch import Argument, Launch, Scaled, Span, launch
from xpu_llm.backends.opencl.packing import code_bytes, piece_words
from xpu_llm.backends.opencl.traits import PANEL_ROWS, header_piece_bytes
from xpu_llm.backends.ops import Matrix
from xpu_llm.base.sizes import ceil_div

_ITEMS = 256


def repack(source: Matrix, target: Matrix) -> Launch:
    """Their rows fill whole panels."""
    format, codes = source.format, code_bytes(target)
    group = format.group_size or source.columns
    arguments: dict[str, Argument] = {
        "source": source.storage,
        "groups": ceil_div(source.columns, group),
        "header_size": format.group_bytes // 2 if format.group_size else 0,
        "code_size": group * format.bits // 16,
        "flipped": 0x8080 if format.is_integer and format.bits == 8 else 0,
        "words": target.storage,
        "code_words": codes // target.rows // 4,
        "headers": Span(target.storage, codes),
        "header_words": (target.storage.nbytes - codes) // target.rows // 4,
    }
    defines = {
        "LANE": lane_bytes(format) // 2,
        "CODE_PIECE": piece_words(format),
        "HEADER_PIECE": header_piece_bytes(format) // 4,
    }
    panels = target.rows // PANEL_ROWS
    words = Scaled(None, plus=ceil_div(target.storage.nbytes // panels // 4, _ITEMS))
    return launch("repack.cl", "repack", (words, panels, 1), _ITEMS, defines, arguments)
