"""Checking and timing a kernel on a real device."""
