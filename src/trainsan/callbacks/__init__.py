"""Callbacks for people who would rather configure a trainer than wrap a script."""
