"""The script that `trainsan demo` runs."""
