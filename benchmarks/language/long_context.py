"""Do a small seeded model's logits after 4,000 tokens agree with NumPy's in float64, for each family?

python -m benchmarks.language.long_context --device cuda --device vulkan

The prompt runs in chunks, and 16 more tokens are decoded. The error is the worst token's relative L2 error, and the
exit status is 1 if one passes its tolerance.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

import trivet
from benchmarks.language import common
from benchmarks.models.check import TOLERANCES
from tests.helpers.language_models import FAMILIES, VOCABULARY, seeded_model

DECODED = 16


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("--device", action="append")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16"], default=["fp32", "fp16"])
    parser.add_argument("--tokens", type=int, default=4000)
    options, failed = parser.parse_args(arguments), False
    length = options.tokens + DECODED
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, length).tolist()
    sizes = dict(hidden_size=256, head_dim=64, intermediate_size=512, max_position_embeddings=2 * length)
    with tempfile.TemporaryDirectory() as scratch:
        for family in options.families:
            window = dict(sliding_window=options.tokens // 3) if "sliding_window" in FAMILIES[family] else {}
            seeded = seeded_model(Path(scratch, family), family, **sizes, **window)
            expected = seeded.logits(tokens)[options.tokens - 1 :]
            for device, name in itertools.product(options.device or ["auto"], options.precisions):
                with trivet.LanguageModel(seeded.folder, device, precision=name) as model:
                    logits = common.logits(model, tokens, first=options.tokens)
                error = (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
                failed |= not error <= TOLERANCES[name]
                print(f"{family} on {device} in {name}: error {error:.1e}, at most {TOLERANCES[name]:g}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
