"""The folder that `record` and `check` put on a program's PYTHONPATH. Keep nothing else in it."""
