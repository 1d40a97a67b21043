"""Adds methods to one module. Bound attributes would make a cycle, and `del model` would free nothing."""

import functools
from typing import Any


def mix_into(module: Any, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed(mixin, module.__class__)


@functools.cache
def _mixed(mixin: Any, base: Any) -> Any:
    """Under the base's names, by which transformers looks things up."""
    recipe = (mixin, *vars(base).get("_mixed_from", (base,)))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """pickle would look for the class under its name, and find the base."""
        return _blank, recipe, self.__getstate__()

    @functools.wraps(base.forward)  # transformers reads its signature
    def forward(*args: Any, **kwargs: Any) -> Any:
        return mixin.forward(*args, **kwargs)

    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    names |= {"__reduce_ex__": reduce, "_mixed_from": recipe}
    if "forward" in vars(mixin):
        names["forward"] = forward
    return type(base)(base.__name__, (mixin, base), names)


def _blank(*recipe: Any) -> Any:
    return object.__new__(functools.reduce(lambda base, mixin: _mixed(mixin, base), reversed(recipe)))
