"""Makes a few kilobytes take the way of a large copy: in pieces, on several threads, and around a ring."""

from trivet.runtime import copies, staging


def shrink(monkeypatch, cores=3):
    for name in "_FIRST_PIECE", "_PAGE_BYTES", "_HELPER_BYTES":
        monkeypatch.setattr(copies, name, 256)
    for name in "PARALLEL_BYTES", "_LARGEST_PIECE":
        monkeypatch.setattr(copies, name, 512)
    monkeypatch.setattr(copies, "_cores", lambda: cores)
    monkeypatch.setattr(staging, "STAGING_BYTES", 2048)
    monkeypatch.setattr(staging, "MAX_STAGING_BYTES", 4096)
    monkeypatch.setattr(staging, "_windows", staging._windows.__wrapped__)
