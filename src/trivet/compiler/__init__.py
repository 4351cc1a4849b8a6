"""The pipeline from a model to an artifact, with its cache and its tuner."""
