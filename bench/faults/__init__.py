"""One seeded campaign of faults over all of tlpool. docs/faults.md describes it."""
