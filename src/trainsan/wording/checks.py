"""What `trainsan.checks` says. Old code may match the first sentence of each."""

TEXT = {
    "parameter": (
        "Detected nan and/or inf values in `{name}`. It has {nan} NaN and {infinite} infinite "
        "among {size} values; `trainsan run` finds where they come from."
    ),
    "gradient": "the gradient of `{name}` has {nan} NaN and {infinite} infinite of {size} values",
    "loss": "The loss returned in `training_step` is {value}.",
    "not_model": "expected a torch Module or a Paddle Layer, and got {kind}",
    "not_loss": "expected a tensor, a number or None as the loss, and got {kind}",
}
