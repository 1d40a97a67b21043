"""Gives the processes that a test starts a stand-in GPU, under the real torch.xpu or torch.cuda."""

import json
import os
from collections import Counter
from pathlib import Path

from xpu_llm.base.sizes import GIB


def gpu(name, device_id=0, sub_group_sizes=(16, 32), integrated=False):
    return {
        "name": name,
        "device_id": device_id,
        "total_memory": 8 * GIB,
        "sub_group_sizes": sub_group_sizes,
        "is_integrated_gpu": integrated,
        "driver_version": "1.6",
    }


A770 = gpu("Intel(R) Arc(TM) A770 Graphics", 0x56A0, (8, 16, 32))
B70 = gpu("Intel(R) Graphics [0xe223]", 0xE223)
INTEGRATED = gpu("Intel(R) Graphics", 0x7D55, (8, 16, 32), integrated=True)
H100 = gpu("NVIDIA H100 80GB HBM3") | {"major": 9}


class StandIn:
    def __init__(self, folder, *gpus, kind="xpu", **settings):
        self._folder = folder = Path(folder)
        self.flags = ("--device", kind, "--backend", "triton")
        self._settings = {"kind": kind, "cards": [c | {"uuid": str(index)} for index, c in enumerate(gpus)]}
        self.set(collectives={"xccl" if kind == "xpu" else "nccl": None})
        self.set(**{"kernel_faults": {}, "graphs": True, "max_allocation": 4 * GIB - 1} | settings)
        (build := folder / "torch-0.dist-info").mkdir()
        version = "2.13.0+xpu" if kind == "xpu" else "2.13.0"
        (build / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        self.env = os.environ | {
            "PYTHONPATH": f"{folder}:{Path(__file__).with_name('standin')}",
            "STANDIN_FOLDER": str(folder),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "TRITON_INTERPRET": "1",
        }

    def set(self, **settings):
        """For the next process."""
        self._settings |= settings
        (self._folder / "settings.json").write_text(json.dumps(self._settings))

    def install_ccl(self, version):
        (self._folder / "oneccl_bindings_for_pytorch.py").touch()
        (bindings := self._folder / "oneccl_bind_pt-0.dist-info").mkdir()
        (bindings / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: oneccl_bind_pt\nVersion: {version}\n"
        )

    def lose(self):
        (self._folder / "lose").touch()

    def take_notes(self):
        """What has happened on the GPU since the last call."""
        notes = Counter((path := self._folder / "notes").read_text().splitlines())
        path.write_text("")
        return notes
