"""Object detectors that have their non-maximum suppression inside the model."""
