"""AMD's architectures."""

from trivet.targets.target import Target

AMD: dict[str, Target] = {}
