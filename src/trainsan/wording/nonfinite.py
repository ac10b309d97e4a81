"""Findings about NaN and infinity, apart from the causes in single ops."""

TEXT = {
    "held": "{label} with {counts}",
    "result_is": "the result is {held}",
    "gradient_is": "the gradient is {held}",
    "range": "{label} from {low:.4g} to {high:.4g}",
    "operands": "the operands are {operands}",
    "finite_loss": "the loss is finite, so no log would have shown this",
    "masked_later": (
        "the loss is finite because this value is discarded later, "
        "but the backward pass multiplies it by 0, which gives NaN"
    ),
    "masked_later.help": "make the input safe before the op: a `where` after it is too late",
    "inner": "it arises in the hand-written backward, at {file}:{line}",
    "harmed": "the gradient is not finite for {names}",
    "poisoned": "this poisons {names}, which leaving out the update does not undo",
    "more": "and {count} more",
    "input": "{what} arrives in the batch and does harm",
    "field": "field `{field}` of the batch",
    "an_input": "an input",
    "input.note": "{name} is {held}",
    "input.help": "correct or drop the sample, or fill the gap before the model sees it",
    "input.masked.help": "replace the value before any arithmetic: masking afterwards is too late",
    "made": "the dataset makes it here: {how}",
    "made_by": "the dataset makes it here, in `{op}`",
    "made_by.help": "guard this line against zero, negative and empty values",
    "first_used": "it is first used at {file}:{line}",
    "carried": "{what} is carried in from an earlier computation",
    "carried.help": "look at the state that is kept between steps, such as a hidden state or queue",
    "state": "`{name}` holds {what} before this step uses it",
    "state.help": "check the checkpoint that it was loaded from, and that it is initialised",
    "state.half.help": (
        "check the checkpoint that it was loaded from: float16 stores anything above 65504 as inf"
    ),
    "state.later.help": "if it was sound before, look at what writes it, such as a moving average",
    "by_hand": "the update",
    "update": "{optimizer} writes {what} into `{name}`, although every gradient is finite",
    "update.eps": "eps={eps:g} rounds to 0 in float16, so the update divides by 0",
    "update.eps.help": "keep the weights in float32 and use autocast, or raise eps to 1e-4",
    "update.no_eps.help": "give the optimizer an eps above 0",
    "update.help": "check the learning rate and the optimizer's state, if that was loaded",
    "rate": "the learning rate is {rates}",
    "divergence": "training diverges: values have grown since step {step} and now overflow",
    "climb.loss": "the loss grew from {start:.3g} at step {step} to {end:.3g}",
    "climb.gradient": "the gradient norm grew from {start:.3g} at step {step} to {end:.3g}",
    "leader": "`{name}` from {start:.2g} to {end:.2g}",
    "leaders": "the weights that grew most are {leaders}",
    "overflowed_at": "`{op}` is only where the numbers ran out; no op or sample is to blame",
    "divergence.help": "lower the learning rate, warm it up, clip gradients or normalise inputs",
    "unfaithful": "the replay shows the fault, but its loss differs from the live step's",
    "not_reproduced": "running the step again did not show the fault, so nothing is confirmed",
    "unexplained.loss": "the loss is not finite, and its origin could not be found",
    "unexplained.gradient": "a gradient is not finite, and its origin could not be found",
    "unexplained.help": (
        "look for what a second run of the step can't repeat: NumPy code, threads, "
        "outside state, or changes to the gradients after the backward pass"
    ),
    "earliest": "the result of `{op}` is the earliest non-finite value that is still in memory",
    "gradient_writer": "this line changed the gradients after the backward pass",
}
