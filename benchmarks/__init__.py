"""Trivet beside its peers on real networks. `python -m benchmarks.run --help` lists the options."""
