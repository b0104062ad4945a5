"""Measure the pack beside its peers. docs/performance.md has the figures."""
