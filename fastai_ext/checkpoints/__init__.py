"""A run's saved state: its type, its file format, its files, and when it may be continued."""
