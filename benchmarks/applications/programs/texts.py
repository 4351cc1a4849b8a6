"""What the programs read, say and embed."""

import random

SENTENCES = [
    "The ferry leaves at seven, and the next one is not until noon.",
    "Please close the window before it starts to rain.",
    "A small library has opened behind the old railway station.",
    "She counted the boxes twice, wrote the number down, and went to look for the driver.",
    "Nobody knew who had left the lights on.",
    "In winter the lake freezes, and the children walk across it to school.",
    "The recipe calls for two eggs, a cup of flour and a little salt.",
    "We will talk about it tomorrow.",
]


def passages(count):
    """Of one to six sentences each."""
    rng = random.Random(0)
    return [" ".join(rng.sample(SENTENCES, rng.randint(1, 6))) for _ in range(count)]
