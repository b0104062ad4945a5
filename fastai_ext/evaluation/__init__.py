"""Score a predictor on a data set, and audit the data set's labels."""
