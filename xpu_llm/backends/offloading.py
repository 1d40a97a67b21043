"""What a GPU's backend needs in order to share a model with the CPU."""

from abc import abstractmethod
from collections.abc import Callable

from torch import Tensor

from xpu_llm.backends.interface import Backend
from xpu_llm.backends.ops import Matrix

Action = Callable[[], None]


class OffloadingBackend(Backend):
    """Its traits name a `host`. The actions that it returns are for use within `between`."""

    @abstractmethod
    def row_copier(self, count: Tensor, *pairs: tuple[Tensor, Tensor]) -> Action:
        """Copies the first rows of each source to its target, all to the host or all to the GPU.

        Both are contiguous and of one type. A copy to the GPU may end only with the next one from it.
        """

    @abstractmethod
    def upload_aside(self, source: Tensor, target: Tensor) -> None:
        """Copies bytes to the GPU while that works on others, and waits. It is called on another thread."""

    @abstractmethod
    def repacker(self, *pairs: tuple[Matrix, Matrix]) -> Action:
        """Converts matrices on the GPU from the CPU's layout to this backend's, and waits."""
