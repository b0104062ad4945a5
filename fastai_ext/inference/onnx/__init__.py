"""A predictor as one ONNX file: its graph, its check, and running it."""
