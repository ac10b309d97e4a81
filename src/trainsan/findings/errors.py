"""The exceptions that trainsan raises."""

# After any of these, every call to the device raises.
DEAD_CONTEXT = (
    "device-side assert|illegal memory access|illegal instruction|unspecified launch fail"
    r"|CUDA error\((700|710|715|716|719)\)"
)


class TrainingFault(Exception):
    """Stops a run after its finding has been recorded."""

    __module__ = "trainsan"


class InputError(ValueError):
    """Something given to trainsan can't be used. The command prints the text and exits with 2."""
