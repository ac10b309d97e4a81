"""`trainsan explain`: the first real failure in the log of a dead run.

source (bytes) -> sieve (a bounded excerpt) -> lines -> events, curves, machine -> verdict
"""
