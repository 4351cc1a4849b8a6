"""Recognising error messages, by the signatures in data/signatures/.

A signature gives each of its causes a weight, from 9 (the message names it) to 3 (it is possible). A table named for a
circumstance, such as `wsl`, replaces weights where that holds. In a phrase, case and spacing don't count, `<a|b>` is
either, `*` is a short gap, and `{name}` or `{name=start}` is a word for that blank of the cause. Nothing in a phrase
repeats without a bound, so the time is linear in the text.
"""

import functools
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trivet.diagnosis import knowledge
from trivet.diagnosis.bug_report import affirmed
from trivet.diagnosis.knowledge import version
from trivet.diagnosis.machine_view import MachineView

_Match = tuple[str, dict[str, str]]  # A message's words, and its blanks.
_SPECIAL = re.compile(r"(\{\w+(?:=[^{}]+)?\}|<[^<>]*\|[^<>]*>|\*)")
_QUOTES = re.compile('["`\u2018\u2019\u201c\u201d]')
_SEPARATORS = " _':*-"
_SQUEEZE = str.maketrans("", "", _SEPARATORS)
_LEAST_SQUEEZED = 16  # In letters. A shorter match could span the ends of unrelated words.
_NAMED = 9  # The weight of a cause that the message names outright. No circumstance rules such a cause out.
_LIKELY = 2  # How far a likely cause's weight may be below the greatest.
_FAILED_WITH = r"[ :]{0,2}(?:error|err|failure|failed|returned|result)(?: with)?(?::? error)?(?: code)?[ :=(#]{0,3}"
_STATUSES = {  # A call or a library, and the number of its error.
    "cuda": rf"cu(?:da[a-z]{{0,24}}|init)(?:\(\))?(?: driver| runtime| library| init){{0,3}}{_FAILED_WITH}"
    r"|cudasuccess \(",
    "rocm": rf"hip(?<![a-z]hip)[a-z]{{0,24}}(?:\(\))?(?: runtime)?{_FAILED_WITH}",
    "vulkan": rf"vk[a-z]{{5,30}}(?:\(\))?{_FAILED_WITH}(?=-)",
}
_STATEMENT_END = re.compile(r"""\n|(?<=[a-z)])\. |["'], ["']""")  # Ends a line, a sentence or a JSON value.
_FAILURE = re.compile(
    r"(?:error|exception)(?: ?[:(]| [a-z]{0,3}\d)|(?:cuda|hip) ?error|fail(?:ed|s|ure)|fatal|crash(?:es|ed)"
    r"|can ?not|can't|could ?n[o']t|unable to|unsupported|incompatible|no such file|(?:is|are) missing"
    r"|not (?:be )?(?:found|supported|compatible|installed|loaded|available|detected|working)"
)


@dataclass(frozen=True)
class ScoredCause:
    cause: str
    weight: float
    score: float  # The weight, lowered if the message fits other causes too. Causes are ranked by it.
    quotes: tuple[str, ...]
    blanks: Mapping[str, str]


class MessageText:
    """Text to search for phrases. It is joined into one line, as terminals and trackers wrap messages anywhere."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"\n[^\n]{0,80}?NVRM: +(?=[a-z]|NVIDIA |System )", " ", text)  # The kernel repeats its prefix.
        text = re.sub(r"UNKNOWN (?=ERROR \(\d)", "", text)  # TensorFlow lacks the error's name, but gives its number.
        words = re.sub("[=-]>", "=", _QUOTES.sub("'", text)).split()  # A phrase's choices can't hold a ">".
        self._text = f" {' '.join(words)} "
        self._folded = knowledge.fold(self._text).replace("barracuda", "barra????")  # Phrases may start inside a word.
        self._squeezed = self._folded.translate(_SQUEEZE)
        self._words = " ".join(set(self._folded.split()))  # Far quicker to search than a long log.

    def find(self, phrases: Iterable[str]) -> _Match | None:
        """Find the first phrase that occurs. Return the matching text and the values of its blanks."""
        for phrase in phrases:
            possible = all(word in self._words for word in _words(phrase))
            if found := (possible and _match(phrase, self._folded)) or self._match_respelled(phrase):
                blanks = {name: self._text[slice(*found.span(name))].rstrip(".") for name in found.groupdict()}
                return self._text[slice(*found.span())].strip(), blanks
        return None

    def _match_respelled(self, phrase: str) -> re.Match[str] | None:
        """Match a long phrase despite other separators or a line break: cudaErrorNoDevice for CUDA_ERROR_NO_DEVICE."""
        if (squeezed := _squeezed(phrase)) and (found := _match(squeezed, self._squeezed)):
            letters = f"[{_SEPARATORS}]{{0,4}}".join(map(re.escape, found[0]))
            return re.search(rf"{letters}(?![a-z\d_])", self._folded) if len(found[0]) >= _LEAST_SQUEEZED else None
        return None

    def statuses(self) -> dict[tuple[str, int], str]:
        """Find the errors that are given only by number, keyed by back end and number."""
        return {
            (backend, int(found[1])): self._text[slice(*found.span())]
            for backend, before in _STATUSES.items()
            for found in re.finditer(rf"(?:{before})(-?\d{{1,3}})(?!\w|\.\d)", self._folded)
        }


@functools.cache
def signatures() -> list[Mapping[str, Any]]:
    files = sorted((knowledge.DATA / "signatures").glob("*.toml"))
    return [signature for file in files for signature in knowledge.table(f"signatures/{file.stem}")["signature"]]


def recognise(message: str, machine: MachineView, status: tuple[str, int | None] | None = None) -> list[ScoredCause]:
    """The causes that a message points to, likeliest first. `status` is a back end and its number for the error."""
    text, holding = MessageText(message), _circumstances(message, machine)
    numbers = text.statuses()
    if status and status[1] is not None:
        numbers[status[0], status[1]] = f"error {status[1]}"

    def find(signature: Mapping[str, Any]) -> _Match | None:
        known = signature.get("status", {})
        numbered = (quote for (backend, number), quote in numbers.items() if number in known.get(backend, ()))
        return text.find(signature["says"]) or next(((quote, {}) for quote in numbered), None)

    return _rank([(_weights(each, holding), found) for each in signatures() if (found := find(each))], holding)


def guess(message: str, machine: MachineView) -> list[ScoredCause]:
    """Guess for an unrecognised message: the usual causes of its symptom, or else of the component that failed."""
    holding, families = _circumstances(message, machine), knowledge.table("guesses")["signature"]
    failing = " | ".join(each for each in _STATEMENT_END.split(message) if _FAILURE.search(each.lower()))
    for key, text in ("says", MessageText(message)), ("names", MessageText(failing)):
        matches = [(_weights(each, holding), found) for each in families if (found := text.find(each.get(key, ())))]
        if candidates := _rank(matches, holding):
            return candidates
    return []


def _circumstances(message: str, machine: MachineView) -> dict[str, tuple[str, ...]]:
    """The circumstances that hold, each with the words of the message that show it."""
    text, facts, capabilities = MessageText(affirmed(message)), machine.facts, list(map(version, machine.capabilities))
    known = {
        "wsl": facts.system.wsl,
        "container": facts.system.container,
        "windows": facts.system.os == "windows" and not facts.system.wsl,
        "windows-driver": machine.platform == "windows",
        "mac": facts.system.os == "darwin",
        "jetson": machine.jetson,
        "nvidia": machine.nvidia,
        "amd": machine.amd,
        "old-gpu": capabilities and min(capabilities) < (7, 5),
        "only-old-gpus": capabilities and max(capabilities) < (7, 5),
        "new-gpu": capabilities and max(capabilities) >= (10, 0),
        "only-new-gpus": capabilities and min(capabilities) >= (10, 0),
        "architectures-differ": len(capabilities) > 1,
        "driver-runs": facts.nvidia.nvml,
        "devices-chosen": "CUDA_VISIBLE_DEVICES" in facts.variables,
        "hip-devices-chosen": {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"} & facts.variables.keys(),
        "gfx-override": "HSA_OVERRIDE_GFX_VERSION" in facts.variables,
    }
    table = knowledge.table("circumstances")
    holding: dict[str, tuple[str, ...]] = {name: () for name, value in known.items() if value and name not in table}
    for name, entry in table.items():
        within, found = entry.get("within", ()), text.find(entry.get("says", ()))
        shown = found or known.get(name, "says" not in entry)
        if shown and holding.keys() >= set(within) and holding.keys().isdisjoint(entry.get("unless", ())):
            holding[name] = sum((holding[each] for each in within), (found[0],) if found else ())
    return holding


def _weights(signature: Mapping[str, Any], holding: Collection[str]) -> dict[str, float]:
    pairs = (pair for name, table in signature.items() if name == "causes" or name in holding for pair in table.items())
    return {cause: weight for cause, weight in dict(pairs).items() if weight}


def _rank(matches: list[tuple[dict[str, float], _Match]], holding: Mapping[str, tuple[str, ...]]) -> list[ScoredCause]:
    """Rank the messages' causes. The circumstances add some causes and rule out others."""
    entries = {name: entry for name, entry in knowledge.table("circumstances").items() if name in holding}
    excluded = {cause for entry in entries.values() for cause in entry.get("rules_out", ())}
    greatest = max((weight for weights, _ in matches for weight in weights.values()), default=0)
    candidates, likely = list[ScoredCause](), dict[str, str]()
    for weights, (quote, blanks) in matches:
        left = {cause: weight for cause, weight in weights.items() if weight >= _NAMED or cause not in excluded}
        candidates += _score(left, (quote,), blanks)
        likely |= {cause: quote for cause, weight in weights.items() if weight >= greatest - _LIKELY}
    for name, entry in entries.items():
        if symptom := next((likely[cause] for cause in entry.get("after", ()) if cause in likely), None):
            left = {cause: weight for cause, weight in entry["suggests"].items() if cause not in excluded}
            candidates += _score(left, (symptom, *holding[name]), {})
    if not candidates:  # If the circumstances rule out every cause, trust the messages instead.
        candidates = [scored for weights, (quote, blanks) in matches for scored in _score(weights, (quote,), blanks)]
    by_cause: dict[str, list[ScoredCause]] = {}
    for scored in sorted(candidates, key=lambda scored: -scored.score):
        by_cause.setdefault(scored.cause, []).append(scored)
    return sorted((_combined(*each) for each in by_cause.values()), key=lambda scored: -scored.score)


def _score(weights: Mapping[str, float], quotes: tuple[str, ...], blanks: Mapping[str, str]) -> list[ScoredCause]:
    """Score one message's causes. Weights are log2 odds, so two equally likely causes each lose one point."""
    greatest = max(weights.values(), default=0)
    doubt = math.log2(sum(2 ** (weight - greatest) for weight in weights.values()) or 1)
    return [ScoredCause(cause, weight, weight - doubt, quotes, blanks) for cause, weight in weights.items()]


def _combined(best: ScoredCause, *others: ScoredCause) -> ScoredCause:
    """Merge the scores of one cause. Several messages that agree count a little more than the best of them."""
    blanks = {name: word for scored in [*others, best] for name, word in scored.blanks.items()}
    return replace(best, score=best.score + sum(scored.score for scored in others[:2]) / 10, blanks=blanks)


def _match(phrase: str, text: str) -> re.Match[str] | None:
    possible = all(any(word in text for word in words) for words in _anchors(phrase))
    return _pattern(phrase).search(text) if possible else None


@functools.cache
def _squeezed(phrase: str) -> str | None:
    """The phrase without separators, or None if it needs them to end a blank, measure a gap or end a word."""
    return None if "{" in phrase or "*" in phrase or phrase[-1] in _SEPARATORS else phrase.translate(_SQUEEZE)


@functools.cache
def _words(phrase: str) -> list[str]:
    """The literal words of a phrase. Any text that matches it contains them all."""
    return _SPECIAL.sub(" ", phrase.lower()).split()


@functools.cache
def _anchors(phrase: str) -> list[list[str]]:
    """Lists of words: a matching text has one from each. Checking these first avoids running most patterns."""
    parts = _SPECIAL.split(re.sub(r"\{\w+=([^{}]+)\}", r"\1*", phrase.lower()))
    choices = [part[1:-1].split("|") for part in parts[1::2] if part[0] == "<"]
    return sorted([*([part] for part in parts[::2]), *choices], key=lambda words: -min(map(len, words)))


@functools.cache
def _pattern(phrase: str) -> re.Pattern[str]:
    return re.compile(_translate(phrase.lower()) + r"(?!(?<=\d)\d)")  # A final number must not continue.


def _translate(phrase: str) -> str:
    pattern = ""
    for part in _SPECIAL.split(phrase):
        if not _SPECIAL.fullmatch(part):
            pattern += re.escape(part)
        elif part == "*":
            pattern += ".{0,120}?"
        elif part[0] == "<":
            pattern += f"(?:{'|'.join(map(re.escape, part[1:-1].split('|')))})"
        else:
            name, _, start = part[1:-1].partition("=")
            pattern += rf"(?P<{name}>{_translate(start)}[\w.+-]{{0,60}}+)"
    return pattern
