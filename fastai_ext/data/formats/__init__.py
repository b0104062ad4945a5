"""Read a data set as its `Source` says: a reader for each way to keep images and masks."""
