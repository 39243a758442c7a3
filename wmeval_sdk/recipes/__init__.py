"""Recipes and their TOML format."""
