"""What images and masks are to a model: its card, decoding, preprocessing and colours."""
