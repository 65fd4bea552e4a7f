"""Sweep files and recordings, as jobs."""
