"""Suites: several models on several recipes, in one table."""
