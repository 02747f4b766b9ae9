"""Defines the errors that end a command with one message. A kernel's own faults become verdicts instead."""


class KilnError(Exception):
    exit_status: int


class InputError(KilnError):
    """The command was used wrongly, or one of the user's files cannot be used."""

    exit_status = 2


class SetupError(KilnError):
    """The environment or the endpoint failed."""

    exit_status = 3


class OutOfTime(Exception):
    """A run's time limit passed in the middle of a step, which is then left for the next run."""
