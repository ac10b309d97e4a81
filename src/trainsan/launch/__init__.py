"""The supervisor: it starts the real interpreter and outlives it."""
