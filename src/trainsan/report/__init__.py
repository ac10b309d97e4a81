"""Findings as JSON, in the terminal and as a page."""
