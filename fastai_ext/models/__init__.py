"""The architectures, the adapter for other people's models, and the loading of weights."""
