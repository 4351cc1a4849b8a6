"""A fixture that lists the plans that get compiled."""

import pytest


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """With an empty cache: the target, shapes and tuning budget of each plan that is really compiled."""
    from trivet.compiler import pipeline

    calls, compile_plan = [], pipeline.compile_plan

    def spy(model, target, shapes, **options):
        calls.append((target.name, dict(shapes), options["tuning"] and options["tuning"].seconds))
        return compile_plan(model, target, shapes, **options)

    monkeypatch.setenv("TRIVET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pipeline, "compile_plan", spy)
    return calls
