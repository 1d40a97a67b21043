"""Registers the faulty backend as a plug-in would be, and tells it what to do."""

import os

from tests.support import REPOSITORY


class Faults:
    flags = ("--backend", "faulty")

    def __init__(self, folder):
        self._folder = folder
        distribution = folder / "faulty-1.dist-info"
        distribution.mkdir()
        (distribution / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
        (distribution / "entry_points.txt").write_text(
            "[xpu_llm.backends]\nfaulty = tests.support.faulty_traits:TRAITS\n"
        )
        self.env = os.environ | {"PYTHONPATH": f"{folder}:{REPOSITORY}", "FAULTS_FOLDER": str(folder)}

    def order(self, fault, token="any", once=False):
        """The fault strikes each step that holds the token."""
        (self._folder / f"order.{fault}.{'once' if once else 'always'}.{token}").touch()

    def clear(self):
        for order in self._folder.glob("order.*"):
            order.unlink()

    @property
    def steps(self):
        """How many requests each step so far has had."""
        return self._noted("steps")

    @property
    def swapped_blocks(self):
        return sum(self._noted("copies"))

    def _noted(self, name):
        path = self._folder / name
        return list(map(int, path.read_text().split())) if path.exists() else []
