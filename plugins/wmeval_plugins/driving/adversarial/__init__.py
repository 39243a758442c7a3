"""Interactive safety: a planner drives through recorded scenes with one scripted adversary added."""
