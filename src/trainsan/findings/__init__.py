"""Findings as plain data, and the functions that put a fault's facts into words."""
