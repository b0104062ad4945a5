"""UPerNet, and the reading of weights."""
