"""Are 64 greedy tokens in fp32 those of another runtime, for eight prompts alone and then in one batch?

python -m benchmarks.language.agreement hf://HuggingFaceTB/SmolLM2-135M-Instruct --transformers PYTHON
python -m benchmarks.language.agreement smollm2-int4 distilgpt2   # Folders with a model.onnx, beside ONNX Runtime.

PYTHON is one that has PyTorch and transformers. The exit status is 1 if any token differs.
"""

import sys

from benchmarks.language import common, peers
from benchmarks.language.perplexity import TEXT

LENGTHS = 1, 3, 8, 17, 33, 60, 100, 150


def prompts_for(model):
    """Passages of the text, with different starts so that none is a prefix of another."""
    tokens = model.tokenizer.encode(TEXT.read_text(), add_special_tokens=False)
    return [tokens[40 * i : 40 * i + length] for i, length in enumerate(LENGTHS)]


def finished(answer):
    list(answer)
    return answer.token_ids


def agreeing(answer, expected):
    return next((i for i, token in enumerate(expected) if answer[i : i + 1] != [token]), len(expected))


def check(source, options):
    count = options.tokens
    room = dict(max_length=max(LENGTHS) + count, max_batch=len(LENGTHS))
    with common.endless(source, options.device, precision="fp32", **room) as model:
        prompts, rows = prompts_for(model), []
        start = lambda prompt: model.generate(prompt, max_tokens=count, temperature=0, repetition_penalty=1)
        model.engine.on_step = lambda size, _: rows.append(size)
        together = [finished(answer) for answer in list(map(start, prompts))]
        alone = [finished(start(prompt)) for prompt in prompts]
    if options.transformers:
        name, expected = "transformers", peers.transformers_greedy(options.transformers, source, prompts, count)
    else:
        name, peer = "ONNX Runtime", peers.OnnxRuntime(source, exact=True)
        expected = [list(peer.greedy(prompt, count)) for prompt in prompts]
    print(f"{source}: how many of {count} tokens are those of {name}, after prompts of {LENGTHS} tokens")
    for label, answers in ("alone", alone), (f"in batches of up to {max(rows)}", together):
        print(f"  {label}: {list(map(agreeing, answers, expected))}")
    return alone == together == expected


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--transformers", metavar="PYTHON")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args(arguments)
    return int(not all([check(source, options) for source in options.models]))  # noqa: C419 (each is reported)


if __name__ == "__main__":
    sys.exit(main())
