"""What is particular to PaddlePaddle: its loader and its static graphs."""

TEXT = {
    "no_tensor": "an array of dtype {dtype} can't become a tensor",
    "in_worker": "{kind} in worker {worker} of the loader:\n{text}",
    "epoch_ends": "Paddle takes this for the end of the data, so the rest of the epoch is left out",
    "worker_killed": "Killed",
    "worker_status": "its exit status is {status}",
    "feed.missing": "the program needs the feed `{name}`, which was not given",
    "feed.missing.note": "the feeds given are: {given}",
    "feed.shape": "the feed `{name}` has shape {given}, where the program declares {declared}",
    "feed.dtype": "the feed `{name}` is {given}, where the program declares {declared}",
    "feed.declared": "`{name}` is declared at {file}:{line}",
    "feed.runs_on": "Paddle runs the program all the same, and ops may broadcast the difference",
    "feed.raised": "the run then raised {error}",
    "feed.help": "make the feed agree with `paddle.static.data`, or the declaration with the data",
    "weights_grew": "the norm of the weights grew from {start:.3g} at step {step} to {end:.3g}",
    "run_at": "the program was run at {file}:{line}",
}
