"""The doctor and the kernel checker, on a real GPU."""
