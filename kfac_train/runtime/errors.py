"""Failures that a command reports in a line or two, without a traceback."""


class UsageError(ValueError):
    """A mistake in a flag or a file. The message names it and the way out."""


class DamagedCheckpointError(UsageError):
    """It is not a whole checkpoint, so an older one is worth trying."""


class DivergedError(RuntimeError):
    """Training has blown up and was stopped."""


class Interrupted(SystemExit):
    """A signal stopped the run after it saved. The exit status is the shell's for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote in a message."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:300]
