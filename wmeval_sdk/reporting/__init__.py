"""Tables, terminal output, charts and the HTML report."""
