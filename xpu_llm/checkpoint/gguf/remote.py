"""Plans a GGUF model from its headers on the hub, without downloading its weights."""

import re
from collections.abc import Sequence
from pathlib import Path

from xpu_llm.checkpoint.gguf.header import MAGIC, DamageError, Header, VersionError, read_header
from xpu_llm.checkpoint.hub import Repository

_FIRST_BYTES = 1 << 18
# The few small tensors that hold settings.
_READ_WITH_SETTINGS = re.compile(r"rope_\w+\.weight|blk\.0\.attn_q_norm\.weight")
_MOST_SETTING_FLOATS = 1 << 16


def copy_headers(repository: Repository, names: Sequence[str], folder: Path) -> bool:
    """Writes them with holes in the place of the weights. False: this hub sends only whole files."""
    for name in names:
        size, data, header = repository.size(name), b"", None
        while header is None and len(data) < size:
            more = repository.read(name, len(data), min(max(len(data) // 2, _FIRST_BYTES), size - len(data)))
            if not more:
                return False
            data += more
            try:
                header = read_header(data) if data.startswith(MAGIC) else Header({}, [], 0)
            except EOFError:
                continue
            except (DamageError, VersionError):  # reading the copy names the fault
                break
        (path := folder / Path(name).name).write_bytes(data)
        with path.open("r+b") as file:
            file.truncate(size)
            for start, count in _setting_tensors(header) if header else ():
                if start + count <= size:
                    if (values := repository.read(name, start, count)) is None:
                        return False
                    file.seek(start)
                    file.write(values)
    return True


def _setting_tensors(header: Header) -> list[tuple[int, int]]:
    if not (isinstance(alignment := header.values.get("general.alignment", 32), int) and alignment > 0):
        return []
    start = header.size_bytes + -header.size_bytes % alignment
    small = (entry for entry in header.tensors if 0 < entry.shape[-1] <= _MOST_SETTING_FLOATS)
    return [
        (start + entry.offset, 4 * entry.shape[-1])
        for entry in small
        if _READ_WITH_SETTINGS.fullmatch(entry.name)
    ][:4]
