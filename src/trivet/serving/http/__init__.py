"""The server of the Open Inference Protocol."""
