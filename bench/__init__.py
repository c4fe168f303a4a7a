"""Benchmarks against eager and Inductor. Run `python -m bench --help`."""
