"""What the tests share: back ends, oracles, models, and in `c/` the mock drivers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
C_SOURCES = ROOT / "tests/helpers/c"
FIXTURES = ROOT / "tests/fixtures"
