"""Show results: plots, the HTML report and tables for a terminal."""
