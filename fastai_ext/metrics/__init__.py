"""Metrics in plain torch. Their state stays on the device until a result is read."""
