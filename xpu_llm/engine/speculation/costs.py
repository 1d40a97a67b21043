"""What a step costs on this machine, learned from the steps that run."""

_MEMORY = 0.98  # what is kept of older steps with each new one
# A cost that seems too high keeps drafts out, and with them the steps that would correct it. So it wears off.
_DOUBT = 0.995
_FIRST_SHARE = 0.1  # of a step, for one more token, until steps of several sizes have been seen
_LEAST_SHARE = 0.002
_STIFFNESS = 0.5  # the variance of the sizes, in tokens squared, at which the slope moves half way
_SMALL_TOKENS, _MOST_FACTOR, _FACTOR_WEIGHT = 33, 2, 0.2


class StepCosts:
    """A line through the recent steps' seconds over their tokens, and how far each small size lies off it.

    The line is fitted to relative errors, so that neither a prompt's step nor a stall outweighs the others.
    Sizes lie off it since the first few tokens are nearly free, and kernels work in tiles.
    """

    def __init__(self) -> None:
        self.seconds_per_token = 0.0
        self._fixed_seconds = 0.0
        self._sums = [0.0] * 5
        self._factors = [1.0] * _SMALL_TOKENS

    def seconds(self, tokens: int) -> float:
        """0 until a step has been seen."""
        return self._on_line(tokens) * (self._factors[tokens] if tokens < _SMALL_TOKENS else 1)

    def skip(self) -> None:
        """A step was not run because of its cost."""
        self._sums = [_MEMORY * old for old in self._sums]
        self._fixed_seconds *= _MEMORY
        self.seconds_per_token *= _MEMORY

    def add(self, tokens: int, seconds: float) -> None:
        terms = (1, tokens, seconds, tokens * tokens, tokens * seconds)
        self._sums = [_MEMORY * old + term / seconds**2 for old, term in zip(self._sums, terms, strict=True)]
        size, time, square, product = (total / self._sums[0] for total in self._sums[1:])
        before = _DOUBT * self.seconds_per_token or time / (size + 1 / _FIRST_SHARE)
        slope = (product - size * time + _STIFFNESS * before) / (square - size * size + _STIFFNESS)
        self.seconds_per_token = min(max(slope, _LEAST_SHARE * time / size), time / size)
        self._fixed_seconds = time - self.seconds_per_token * size
        if tokens < _SMALL_TOKENS:
            factor = min(max(seconds / self._on_line(tokens), 1 / _MOST_FACTOR), _MOST_FACTOR)
            self._factors[tokens] += _FACTOR_WEIGHT * (factor - self._factors[tokens])
        self._factors = [1 + _DOUBT * (factor - 1) for factor in self._factors]

    def _on_line(self, tokens: int) -> float:
        return self._fixed_seconds + self.seconds_per_token * tokens
