"""What failures look like in a log. Where several match one exception, the first here wins."""

from trainsan.explain.signatures import bounds, data, machine, numbers, process, tensors

SIGNATURES = (
    *process.HARMLESS,
    *machine.SIGNATURES,
    *bounds.SIGNATURES,
    *numbers.SIGNATURES,
    *data.SIGNATURES,
    *tensors.SIGNATURES,
    *process.SIGNATURES,
)
