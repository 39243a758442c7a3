"""Intuitive physics: whether a model is more surprised by an impossible video than by a matched possible one."""
