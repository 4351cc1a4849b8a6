"""Language models: their checkpoints, their text, and generating from them."""
