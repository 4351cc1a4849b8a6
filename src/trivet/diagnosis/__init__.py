"""Why a machine can't run GPU work: pure rules over facts, whether collected or read from a bug report.

`rules.judge` checks a machine's facts, and `ranking.explain` a pasted error. Neither is imported here, since each of
the doctor's child processes imports this package for its records.
"""
