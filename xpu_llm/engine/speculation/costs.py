"""What a step costs on this machine, learned from the steps that run."""

_MEMORY = 0.98  # what is kept of older steps with each new one
_FIRST_SHARE = 0.1  # of a step, for one more token, until steps of several sizes have been seen
_LEAST_SHARE = 0.002
_STIFFNESS = 0.5  # the variance of the sizes, in tokens squared, at which the slope moves half way


class StepCosts:
    """A line through the recent steps' seconds over their tokens.

    It is fitted to relative errors, so that neither a prompt's step nor a stall outweighs the others.
    """

    def __init__(self) -> None:
        self.seconds_per_token = 0.0
        self._fixed_seconds = 0.0
        self._sums = [0.0] * 5

    def seconds(self, tokens: int) -> float:
        """0 until a step has been seen."""
        return self._fixed_seconds + self.seconds_per_token * tokens

    def add(self, tokens: int, seconds: float) -> None:
        terms = (1, tokens, seconds, tokens * tokens, tokens * seconds)
        self._sums = [_MEMORY * old + term / seconds**2 for old, term in zip(self._sums, terms, strict=True)]
        size, time, square, product = (total / self._sums[0] for total in self._sums[1:])
        before = self.seconds_per_token or time / (size + 1 / _FIRST_SHARE)
        slope = (product - size * time + _STIFFNESS * before) / (square - size * size + _STIFFNESS)
        self.seconds_per_token = min(max(slope, _LEAST_SHARE * time / size), time / size)
        self._fixed_seconds = time - self.seconds_per_token * size
