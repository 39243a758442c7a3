"""Plugin discovery, and construction of parts from names and options."""
