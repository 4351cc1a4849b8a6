"""What `benchmarks.run` is made of: it prepares, checks, tunes and times the contenders."""
