"""Seeded mutation of the inputs of tlpool's own parsers. `python -m bench.fuzz --help` says how to run it."""
