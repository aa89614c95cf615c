"""Signals and other arrays as a kind of data. Start at `task`."""
