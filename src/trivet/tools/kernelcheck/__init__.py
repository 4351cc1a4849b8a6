"""Checks a hand-written CUDA kernel against a NumPy answer, and ports it to HIP."""
