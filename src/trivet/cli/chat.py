"""`trivet chat`."""

import contextlib
import sys
from collections.abc import Iterator

from trivet.cli import language, options
from trivet.errors import InputError, UsageError


def chat(
    model: language.Model,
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
) -> None:
    """Talk with a language model. Each line is a message.

    Ctrl-C stops an answer. /clear starts a new conversation, and /exit or Ctrl-D leaves.
    """
    from trivet.generation.model import LanguageModel
    from trivet.generation.sampling import Sampling

    sampling = language.given(
        temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty, seed=seed
    )
    Sampling(**sampling)  # A mistake is found before the model is compiled.
    interactive = language.standard_input().isatty()
    with LanguageModel(model, device, precision=precision, quantize=quantize, max_length=max_length) as loaded:
        if loaded.conventions.chat_template is None:
            raise UsageError(f"{model} has no chat template, so it can't converse. Use `trivet generate` with it.")
        messages = language.opening(system)
        for line in _lines(interactive):
            if line == "/clear":
                messages = language.opening(system)
                continue
            question = {"role": "user", "content": line}
            try:
                generation = loaded.generate([*messages, question], max_tokens=max_tokens, stop=stop or (), **sampling)
            except InputError as error:
                if not interactive:  # The lines to come were written for a conversation that had this one.
                    raise
                print(f"error: {error} That message was left out. /clear starts anew.", file=sys.stderr)
                continue
            language.stream(generation)
            language.print_closing_line(generation, loaded)
            messages += [question, {"role": "assistant", "content": generation.text}]


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
        print("Ctrl-C stops an answer. /clear starts anew, and /exit or Ctrl-D leaves.", file=sys.stderr)
    try:
        while (line := input("> " * interactive).strip()) != "/exit":
            if line:
                yield line
    except (EOFError, KeyboardInterrupt):
        print(end="\n" * interactive)
    except UnicodeError:
        raise InputError("The input is not valid text. Give UTF-8.") from None
