"""The total tokens a second of `trivet serve`, for one client and for 32.

python -m benchmarks.language.clients 1b-fp16 --device cuda

Each client streams one completion after another, each with a new prompt. Only the new tokens are counted.
"""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import time

import aiohttp
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.language import common, shapes


@contextlib.contextmanager
def serving(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not (line := server.stdout.readline()):
                raise SystemExit("The server did not start.")
            yield json.loads(line)["url"]
        finally:
            server.terminate()


async def complete(session, request):
    """The tokens of one streamed answer, by its usage."""
    async with session.post("/v1/completions", json=request) as response:
        response.raise_for_status()
        *_, usage, done, _ = (await response.read()).split(b"\n\n")
    assert done == b"data: [DONE]", done
    return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]


async def steps(session):
    """The server's count of decoding steps, and the sums of their rows and of their seconds."""
    async with session.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    return np.array([samples[f"trivet_batch_{name}"] for name in ("rows_count", "rows_sum", "seconds_sum")])


async def throughput(url, clients, rounds, requests):
    """Tokens a second, and a description of the steps that made them."""

    async def client(own):
        return sum([await complete(session, request) for request in own])

    work = [list(itertools.islice(requests, rounds)) for _ in range(clients)]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        before, started = await steps(session), time.perf_counter()
        tokens = sum(await asyncio.gather(*map(client, work)))
        seconds = time.perf_counter() - started
        count, rows, decoding = await steps(session) - before
    share = f"{decoding / seconds:.0%} of the time"
    return tokens / seconds, f"steps of {rows / count:.1f} rows and {1e3 * decoding / count:.2f} ms took {share}"


def main(arguments=None):
    parser = common.parser_for(__doc__)
    parser.add_argument("shape", nargs="?", default="1b-fp16", choices=shapes.SHAPES | shapes.SMALL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=64, help="Tokens in each prompt.")
    parser.add_argument("--new", type=int, default=256, help="Tokens in each answer.")
    parser.add_argument("--rounds", type=int, default=4, help="Requests from each client.")
    common.add_model_options(parser)
    options = parser.parse_args(arguments)

    folder, precision = common.resolve(options.shape, options, options.device)
    command = [sys.executable, "-m", "trivet", "serve", folder, "--port=0", "--json", f"--device={options.device}"]
    command += [f"--max-batch={options.clients}", *[f"--precision={precision}"] * bool(precision)]
    vocabulary = shapes.shape_of(options.shape).config["vocab_size"]
    prompts = (shapes.prompt(options.prompt, vocabulary, seed) for seed in itertools.count())
    settings = dict(max_tokens=options.new, stream=True, stream_options={"include_usage": True})
    with serving(command) as url:
        for label, sampling in ("greedy", dict(temperature=0)), ("top-k 40", dict(temperature=0.8, top_k=40)):
            requests = (settings | sampling | {"prompt": prompt} for prompt in prompts)
            asyncio.run(throughput(url, options.clients, 1, requests))  # It is not counted.
            print(f"{options.shape}, {label}")
            results = {n: asyncio.run(throughput(url, n, options.rounds, requests)) for n in (1, options.clients)}
            for n, (speed, detail) in results.items():
                print(
                    f"  {n:>3} at once: {speed:>7,.0f} tokens/s, {speed / results[1][0]:>4.1f}x; {detail}", flush=True
                )


if __name__ == "__main__":
    main()
