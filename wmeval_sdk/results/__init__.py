"""Run directories, aggregation of rows into scores, and comparison of runs."""
