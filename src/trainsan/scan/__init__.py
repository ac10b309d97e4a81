"""`trainsan scan`: every bad sample of every loader, before anyone pays for training."""
