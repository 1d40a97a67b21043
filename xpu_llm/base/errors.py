"""Failures that the user can mend. The command prints their message without a traceback."""


class UserError(RuntimeError):
    exit_status = 1


class InputError(UserError, ValueError):
    """A flag, a file or a model that cannot be used."""

    exit_status = 2


class RefusedError(UserError):
    """A run that would not fit in memory."""

    exit_status = 3
