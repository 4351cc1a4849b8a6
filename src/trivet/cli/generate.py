"""`trivet generate`."""

import logging
import time
from typing import Annotated

from typer import Argument, Exit, Option

from trivet.cli import display, language, options
from trivet.errors import UsageError

_log = logging.getLogger("trivet")


def generate(
    model: language.Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The user's message. With -, it is read from the input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    system: language.System = None,
    max_tokens: language.MaxTokens = None,
    temperature: language.Temperature = None,
    top_k: language.TopK = None,
    top_p: language.TopP = None,
    repetition_penalty: language.Penalty = None,
    seed: language.Seed = None,
    stop: language.Stop = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    quantize: options.Quantize = None,
    max_length: language.MaxLength = None,
    as_json: options.Json = False,
) -> None:
    """Stream a language model's answer to a prompt.

    The settings for sampling default to the model's own.
    """
    from trivet.generation.model import LanguageModel
    from trivet.generation.sampling import Sampling

    if raw and system is not None:
        raise UsageError("--system needs the chat template, which --raw skips. Give only one of them.")
    sampling = language.given(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
    )
    Sampling(**sampling)  # A mistake is found before the model is compiled.
    text = language.standard_input().read() if prompt == "-" else prompt
    started = time.perf_counter()
    with LanguageModel(model, device, precision=precision, quantize=quantize, max_length=max_length) as loaded:
        if not raw and system is None and loaded.conventions.chat_template is None:
            _log.info("This model has no chat template, so it continues the prompt.")
            raw = True
        messages = [*language.opening(system), {"role": "user", "content": text}]
        generation = loaded.generate(text if raw else messages, max_tokens=max_tokens, stop=stop or (), **sampling)
        load_seconds = time.perf_counter() - started
        language.stream(generation, quiet=as_json)
        if as_json:
            names = "text", "token_ids", "finish_reason", "prompt_tokens", "prompt_seconds", "decode_seconds"
            document = {name: getattr(generation, name) for name in names}
            document |= {"tokens_per_second": language.tokens_per_second(generation), "load_seconds": load_seconds}
            display.print_json(document | {"device": loaded.device.name})
        else:
            language.print_closing_line(generation, loaded)
    if generation.finish_reason == "cancelled":
        raise Exit(language.INTERRUPTED)
