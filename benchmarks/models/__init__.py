"""The models that are measured, their inputs, and the reference's outputs."""
