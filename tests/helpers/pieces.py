"""Makes a few kilobytes take the way of a large copy: in pieces, on several threads, and around a ring."""

from trivet.runtime import copies, staging


def shrink(monkeypatch, cores=3):
    for name, value in {"PARALLEL_BYTES": 512, "_FIRST_PIECE": 256, "_PAGE_BYTES": 256, "_LARGEST_PIECE": 512}.items():
        monkeypatch.setattr(copies, name, value)
    monkeypatch.setattr(copies, "_cores", lambda: cores)
    monkeypatch.setattr(staging, "STAGING_BYTES", 2048)
    monkeypatch.setattr(staging, "MAX_STAGING_BYTES", 4096)
    monkeypatch.setattr(staging, "_windows", staging._windows.__wrapped__)
