"""The contracts that ops and runs must keep, as pure functions."""
