"""Models in 8 bits, beside the same ones in floats."""
