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


async def throughput(url, clients, rounds, requests):
    async def client(own):
        return sum([await complete(session, request) for request in own])

    work = [list(itertools.islice(requests, rounds)) for _ in range(clients)]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        started = time.perf_counter()
        return sum(await asyncio.gather(*map(client, work))) / (time.perf_counter() - started)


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
            one, many = (asyncio.run(throughput(url, n, options.rounds, requests)) for n in (1, options.clients))
            print(f"{options.shape}, {label}: 1 client {one:,.0f} tokens/s, ", end="")
            print(f"{options.clients} clients {many:,.0f}, {many / one:.1f}x", flush=True)


if __name__ == "__main__":
    main()
