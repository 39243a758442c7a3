"""Execution of a recipe: from samples to rows."""
