"""Running a bundle: engines, the batcher, `Detector` and the feature store. Only the PyTorch engine needs torch."""
