"""Seeded property tests: random calls, each of which must match float64 or raise a clear error."""
