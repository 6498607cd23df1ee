"""Not implemented: the name imports, and calling it says so."""
