"""Perplexity on a fixed text, in fp32, in fp16, and with the weights rounded to 8 and to 4 bits.

python -m benchmarks.language.perplexity [MODEL] [--device D]

Every token goes through the plan that decodes. A language model wrote the text for this purpose, so the figures compare
these variants with each other, and with no published ones.
"""

from pathlib import Path

import numpy as np

import trivet
from benchmarks.language import common

TEXT = Path(__file__).with_name("text.txt")
VARIANTS = {
    "fp32": dict(precision="fp32"),
    "fp16": dict(precision="fp16"),
    "int8": dict(quantize="int8"),
    "int4": dict(quantize="int4"),
}


def score(logits, tokens):
    """The perplexity of these tokens, of which each has a row of the logits."""
    shifted = logits - logits.max(1, keepdims=True)
    surprise = np.log(np.exp(shifted).sum(1, dtype=np.float64)) - shifted[np.arange(len(tokens)), tokens]
    return float(np.exp(surprise.mean()))


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("model", nargs="?", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options, first = parser.parse_args(arguments), None
    for name in options.variants:
        with trivet.LanguageModel(options.model, options.device, max_length=1024, **VARIANTS[name]) as model:
            tokens = model.tokenizer.encode(TEXT.read_text(), add_special_tokens=True)[: model.max_length]
            logits = common.logits(model, tokens[:-1], first=1)
        first = first or (name, logits.argmax(1))
        print(f"{name}: {score(logits, tokens[1:]):.3f} over {len(logits)} tokens; ", end="")
        print(f"the likeliest token is {first[0]}'s at {np.mean(logits.argmax(1) == first[1]):.1%} of them", flush=True)


if __name__ == "__main__":
    main()
