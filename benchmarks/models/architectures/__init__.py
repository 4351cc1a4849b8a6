"""Architectures as their makers' libraries build them, with seeded weights. Each goes from one `x` to one `y`."""

from benchmarks.models.architectures import swept, unseen, wide

ARCHITECTURES = wide.ARCHITECTURES | swept.ARCHITECTURES | unseen.ARCHITECTURES
