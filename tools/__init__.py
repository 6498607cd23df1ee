"""Developer tools. None of this ships in the wheel."""
