"""`LanguageModel`: text in, and text out."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from trivet import api
from trivet.errors import InputError, UsageError
from trivet.generation import package
from trivet.generation.answer import Generation, Task
from trivet.generation.engine import Engine
from trivet.generation.options import Options, check_count
from trivet.generation.sampling import Sampling
from trivet.runtime import Device, DeviceInfo, open_device
from trivet.runtime.artifact import Artifact

if TYPE_CHECKING:
    from trivet.generation.chat import ChatTemplate

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_LONGEST_TOKEN = 256  # In characters, with room to spare. A text that can't fit even so is not worth tokenizing.


class LanguageModel:
    """A language model, ready on one device. Any thread may generate with it."""

    def __init__(
        self,
        model: str | os.PathLike[str] | Artifact,
        device: str | Device = "auto",
        *,
        precision: str | None = None,
        keep_fp32: Sequence[str] = (),
        quantize: str | None = None,
        max_length: int | None = None,
        max_batch: int | None = None,
    ) -> None:
        """Load a model, and compile it unless its plans are in the cache.

        Args:
            model: A folder or "hf://owner/repo", with safetensors or an ONNX export; or a `.trivet` file.
            device: A name from `devices()`, which never falls back, or "auto" for the best one that works.
            precision: "fp32", "fp16", "bf16" or "tf32". By default the model's own, but 16-bit safetensors get fp16 on
                a GPU and fp32 on a CPU.
            keep_fp32: The names of nodes that `precision` leaves alone.
            quantize: "int8" or "int4", to round the weights of a float model.
            max_length: The most tokens in a prompt and its answer. By default 4,096, or the model's context if less.
            max_batch: How many answers are generated at once, each with a cache of its own. By default, one.
        """
        options = Options(precision, keep_fp32, quantize, max_length, max_batch)
        if not isinstance(model, Artifact | str | os.PathLike):
            raise UsageError(f"A {type(model).__name__} is not a language model. Give its folder or its hf:// address.")
        if isinstance(model, Artifact) or os.fspath(model).endswith(".trivet"):
            artifact = model if isinstance(model, Artifact) else Artifact.open(model)
            self.conventions, self.tokenizer = package.conventions_of(artifact), package.tokenizer_of(artifact)
            options.check_artifact(artifact)
            self.engine = Engine.open(artifact, device)
        else:
            from trivet.generation.checkpoint import open_checkpoint

            checkpoint = open_checkpoint(model)
            self.conventions, self.tokenizer = checkpoint.conventions, checkpoint.tokenizer
            length = options.length_within(self.conventions.context_length)
            opened = open_device(device, api.missing_toolchain)
            keywords = options.for_engine(checkpoint, opened.info.backend)
            self.engine = Engine.load(checkpoint.read_decoder(length), device=opened, **keywords)
        self._close = weakref.finalize(self, self.engine.close)

    @property
    def device(self) -> DeviceInfo:
        return self.engine.device

    @property
    def max_length(self) -> int:
        return self.engine.max_length

    @property
    def max_batch(self) -> int:
        return self.engine.slots

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Generation:
        """Start on an answer, and give an iterator over its pieces. The model's own defaults stand for a None.

        Args:
            prompt: A list of messages, for the chat template; or a string or a list of token ids, to continue.
            max_tokens: The most tokens in the answer. By default, as many as `max_length` leaves room for.
            temperature: What the logits are divided by. 0 takes the likeliest token.
            top_k: Draw only from this many of the likeliest tokens. 0 is no limit.
            top_p: Draw only from the fewest of the likeliest tokens that have this much probability.
            repetition_penalty: Above 1, it lowers the logits of the tokens in the prompt and the answer.
            seed: The same seed gives the same answer.
            stop: The answer ends before the first of these strings.
        """
        sampling = dict(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty)
        task = self.prepare(prompt, max_tokens, stop, seed=seed, **sampling)
        if not self._close.alive:
            raise UsageError("This language model is closed. Load it again.")
        self.engine.prepare([task.sampling])  # Here Ctrl-C can stop a compile, and the answer's timings leave it out.
        return self.start(task)

    def prepare(self, prompt: Prompt, max_tokens: int | None, stop: str | Sequence[str], **sampling: Any) -> Task:
        """The first half of `generate`, which checks and tokenizes. A server keeps it off its event loop."""
        check_count("max_tokens", max_tokens)
        stops = [stop] if isinstance(stop, str) else stop or ()
        if not (isinstance(stops, list | tuple) and all(isinstance(each, str) and each for each in stops)):
            raise UsageError(f"`stop` is a string or a list of strings, none of them empty, but got {stop!r:.80}.")
        given = [(name, value) for name, value in sampling.items() if value is not None]
        chosen = Sampling(**dict[str, Any]([*self.conventions.sampling.items(), *given]))
        tokens, continues = self._tokens_of(prompt)
        room = self._room_after(len(tokens), max_tokens)
        return Task(tokens, continues, chosen, max_tokens or room, frozenset(self.conventions.end_tokens), tuple(stops))

    def start(self, task: Task, notify: Callable[[bool], None] | None = None) -> Generation:
        return Generation(self, task, notify)

    def close(self) -> None:
        """Cancel the answers in progress, and free the device's memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        from trivet.generation.chat import ChatTemplate

        if self.conventions.chat_template is None:
            raise InputError("This model has no chat template. Give it a plain prompt to continue.")
        return ChatTemplate(self.conventions.chat_template, self.conventions.special_tokens)

    def _tokens_of(self, prompt: Any) -> tuple[list[int], bool]:
        """The tokens, and whether the answer continues their text."""
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"A prompt is a string, or a list of messages or token ids, but got {prompt!r:.80}.")
        if not isinstance(prompt, str) and all(type(each) is int for each in prompt):
            tokens, plain = list(prompt), True
        else:
            plain = isinstance(prompt, str)
            text = prompt if isinstance(prompt, str) else self._chat_template.render(prompt)
            if len(text) > _LONGEST_TOKEN * self.max_length:
                raise self._too_long(f"{len(text):,} characters")
            tokens = self.tokenizer.encode(text, add_special_tokens=plain)  # A template spells out its own.
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token, or one message, to go on from.")
        size = self.conventions.vocabulary_size
        if min(tokens) < 0 or max(tokens) >= size:
            stray = next(token for token in tokens if not 0 <= token < size)
            raise InputError(f"The prompt has the token {stray}, and the model knows only those from 0 to {size - 1}.")
        return tokens, plain

    def _room_after(self, length: int, max_tokens: int | None) -> int:
        if (room := self.max_length - length) < 1:
            raise self._too_long(f"{length:,} tokens")
        if max_tokens and max_tokens > room:
            raise InputError(
                f"The prompt has {length:,} tokens, so only {room:,} more fit in the max_length of "
                f"{self.max_length:,}, not {max_tokens:,}. Lower max_tokens, or shorten the prompt{self._or_longer}."
            )
        return room

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"The prompt has {size}, and at most {self.max_length - 1:,} tokens fit with an answer in the "
            f"max_length of {self.max_length:,}. Shorten it{self._or_longer}."
        )

    @property
    def _or_longer(self) -> str:
        context = self.conventions.context_length
        return f", or raise max_length (--max-length) as far as {context:,}" if context > self.max_length else ""
