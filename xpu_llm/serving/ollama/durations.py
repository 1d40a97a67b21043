"""`keep_alive`: a number of seconds, or a duration as Go writes one."""

import math
import re

_UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "\xb5s": 1e-6,
    "\u03bcs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_SECONDS = re.compile(rf"[+-]?{_NUMBER}")
_DURATION = re.compile(rf"[+-]?(?:{_TERM.pattern}){{1,16}}")

NEVER_SECONDS = (1 << 63) // 10**9  # Go's longest duration, with which Ollama says "never"


def idle_seconds(given: object) -> float:
    """Infinite for a negative one. Raises ValueError."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        seconds = given
    elif isinstance(given, str) and _SECONDS.fullmatch(given):
        seconds = float(given)
    elif isinstance(given, str) and _DURATION.fullmatch(given):
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _TERM.findall(given))
        seconds *= -1 if given.startswith("-") else 1
    else:
        raise ValueError('must be a number of seconds, or a duration such as "90s", "5m" or "1h30m"')
    return seconds if 0 <= seconds < NEVER_SECONDS else math.inf
