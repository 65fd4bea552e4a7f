"""A seeded fault campaign against real sweeps. docs/faults.md describes it."""
