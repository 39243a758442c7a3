"""Planning, traffic rules and closed-loop driving."""
