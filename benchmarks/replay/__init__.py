"""Recorded training runs, played back, so that a search can be scored against the known truth."""
