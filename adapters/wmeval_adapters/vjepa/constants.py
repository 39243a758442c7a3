"""The extent of one token in V-JEPA 1 and 2."""

TUBELET = 2
"""Frames per token."""
PATCH = 16
"""A token's height and width, in pixels."""
