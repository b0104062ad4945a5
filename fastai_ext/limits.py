"""The largest input that is accepted. Each limit is far above what real work needs."""

__all__ = ["LARGEST_SCALE", "LARGEST_SIZE", "LARGEST_WIDTH"]

LARGEST_SIZE = 16_384  # pixels in a size, a crop or a window
LARGEST_SCALE = 16
LARGEST_WIDTH = 4_096  # channels in a decoder
