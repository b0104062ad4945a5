"""The largest input that is accepted. Each limit is far above what real work needs."""

__all__ = [
    "LABEL_VALUES",
    "LARGEST_CLASS_FILE",
    "LARGEST_HEADER",
    "LARGEST_SCALE",
    "LARGEST_SIZE",
    "LARGEST_TOLERANCE",
    "LARGEST_WIDTH",
    "LONGEST_NAME",
    "LONGEST_OUTLINE",
    "MOST_BANDS",
    "MOST_BATCHES",
    "MOST_CLASSES",
    "MOST_ENLARGED_PIXELS",
    "MOST_PIXELS",
    "MOST_SAMPLES",
    "MOST_SUSPECTS",
    "SPARE_TENSORS",
    "SPARE_VALUES",
    "TIMES_THE_FILE",
]

LARGEST_SIZE = 16_384  # pixels in a size, a crop or a window
LARGEST_SCALE = 16
LARGEST_TOLERANCE = 50  # pixels, for boundary F1, whose time grows with the square
MOST_SUSPECTS = 2_000  # on the page of an audit, each with four pictures
LARGEST_WIDTH = 4_096  # channels in a decoder
MOST_BATCHES = 100_000  # to which a small set is repeated, in each epoch

MOST_PIXELS = 2**29  # 23,170 squared; Pillow's own limit would refuse ordinary aerial tiles
MOST_SAMPLES = 4 * MOST_PIXELS  # pixels times bands
MOST_BANDS = 4_096
MOST_ENLARGED_PIXELS = 2**26  # in an image that is scaled up, and then seen whole
LONGEST_OUTLINE = 5_000_000  # pixels; pycocotools takes 80 bytes for each

MOST_CLASSES = 32_767
LONGEST_NAME = 1_000  # characters in a class's name
LABEL_VALUES = range(-(2**31), 2**31)
LARGEST_CLASS_FILE = 2**24  # bytes

LARGEST_HEADER = 2**26  # bytes, in a predictor file: the fingerprints of a million images
# What building its model may allocate. Libraries build some parts twice, and drop a classifier.
TIMES_THE_FILE = 4
SPARE_VALUES = 2**27
SPARE_TENSORS = 2_000
