"""A run's figures as tables, a chart and baselines."""
