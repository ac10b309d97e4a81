"""`trainsan doctor`: whether an environment can train."""
