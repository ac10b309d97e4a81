"""A sanitizer for training runs."""
