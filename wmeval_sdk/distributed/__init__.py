"""Coordination of the processes of one run."""
