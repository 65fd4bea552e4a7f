"""Guided search: whole spaces measured once, and searches replayed against those tables."""
