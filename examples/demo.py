"""Compile a sentence encoder for this machine's best device, and rank a few sentences against a query.
Then have a small language model write a few of its own.

Where the hub can't be reached, a small convolutional network built in code runs in its place.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from tokenizers import Tokenizer

import trivet

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What does a compiler do? Answer in a few sentences."
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "Let the dough rise overnight for a better loaf.",
    "Fusing GPU kernels speeds up deep learning inference.",
    "The night train to Vienna leaves at nine.",
    "Half precision cuts the latency of a neural net.",
    "She ran her fastest marathon in Berlin.",
]
NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
classifier (float[1, 3, 64, 64] image) => (float[1, 10] probabilities) {
    first = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, w1)
    hidden = Relu(first)
    second = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(hidden, w2)
    features = Relu(second)
    flat = Flatten(features)
    logits = MatMul(flat, w3)
    probabilities = Softmax(logits)
}
"""


def read_tokenizer(path):
    settings = json.loads(Path(path).read_bytes())
    settings["padding"]["strategy"] = "BatchLongest"
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # A second step from version 1.0 on.


def rank_sentences(model, tokenizer):
    with trivet.load(model) as session:
        encodings = tokenizer.encode_batch([QUERY, *SENTENCES])
        feeds = {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
        }
        tokens = run_and_time(session, feeds)["last_hidden_state"]

    embeddings = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(f"\nQuery: {QUERY}")
    for similarity, sentence in sorted(zip(embeddings[1:] @ embeddings[0], SENTENCES, strict=True), reverse=True):
        print(f"  {similarity:6.3f}  {sentence}")


def answer_question():
    print(f"\nLoading {LANGUAGE_MODEL}", flush=True)
    with trivet.LanguageModel(LANGUAGE_MODEL, max_length=256) as model:
        answer = model.generate([{"role": "user", "content": QUESTION}], max_tokens=96, temperature=0)
        print(f"Question: {QUESTION}\nAnswer: ", end="")
        for piece in answer:
            print(piece, end="", flush=True)
    count = len(answer.token_ids)
    print(f"\nSpeed: {(count - 1) / answer.decode_seconds:,.0f} tokens a second, over {count} tokens")


def classify_noise():
    rng = np.random.default_rng(0)
    model = parser.parse_model(NETWORK)
    for name, shape, fan_in in [("w1", (16, 3, 3, 3), 27), ("w2", (32, 16, 3, 3), 144), ("w3", (8192, 10), 8192)]:
        weight = rng.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    feeds = {"image": rng.random((1, 3, 64, 64), np.float32)}
    with trivet.load(model) as session:
        probabilities = run_and_time(session, feeds)["probabilities"]

    (expected,) = ReferenceEvaluator(model).run(None, feeds)
    print(f"\nThe likeliest of 10 classes is {probabilities.argmax()}, at {probabilities.max():.3f}.")
    print(f"The largest difference from ONNX's reference implementation is {abs(probabilities - expected).max():.1e}.")


def run_and_time(session, feeds):
    print(f"Device: {session.device.name} ({session.device.description})", flush=True)
    start = time.perf_counter()
    outputs = session.run(feeds)
    print(f"First run: {time.perf_counter() - start:.2f} s (it compiles, unless the plan is in the cache)")
    seconds = []
    for _ in range(20):
        start = time.perf_counter()
        session.run(feeds)
        seconds.append(time.perf_counter() - start)
    shape = list(next(iter(feeds.values())).shape)
    print(f"Latency: {statistics.median(seconds) * 1e3:.2f} ms for an input of {shape}, the median of 20 runs")
    return outputs


def main():
    print(f"Loading {REPOSITORY}", flush=True)
    try:
        model, tokenizer = (hf_hub_download(REPOSITORY, name) for name in ("onnx/model.onnx", "tokenizer.json"))
    except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
        print(f"Can't download it: {error}\nRunning a small network built in code instead.\n", flush=True)
        classify_noise()
    else:
        rank_sentences(model, read_tokenizer(tokenizer))
        answer_question()


if __name__ == "__main__":
    try:
        main()
    except trivet.TrivetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
