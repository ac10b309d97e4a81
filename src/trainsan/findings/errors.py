"""The exceptions that trainsan raises."""


class TrainingFault(Exception):
    """Stops a run after its finding has been recorded."""

    __module__ = "trainsan"


class InputError(ValueError):
    """Something given to trainsan can't be used. The command prints the text and exits with 2."""
