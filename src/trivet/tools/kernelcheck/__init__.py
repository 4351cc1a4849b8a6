"""Checks a hand-written CUDA kernel against a NumPy answer, and carries it to HIP."""
