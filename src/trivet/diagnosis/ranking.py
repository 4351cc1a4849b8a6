"""Ranking the causes of a report: its messages say what might be wrong, and the rules say which its facts bear out."""

import html
import re
from dataclasses import replace
from urllib.parse import unquote

from trivet.diagnosis import knowledge, rules
from trivet.diagnosis.catalogue import causes, diagnose
from trivet.diagnosis.facts import Facts
from trivet.diagnosis.machine import Machine
from trivet.diagnosis.reading import read_facts
from trivet.diagnosis.report import Diagnosis
from trivet.diagnosis.signatures import Clue, Text, guess, recognise

_MOST = 4
_LEAST_SHARE = 0.45  # Of the likeliest cause's score.
_FAULT_ALONE, _FAULT_BONUS, _WARNING_BONUS = 7.5, 4.0, 2.0
_ESCAPES = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033)\[[\d;]{0,20}[a-zA-Z]|\\(?=[\"'])")
_NEWLINES = re.compile(r"(?<!\\)(?:\\r)?\\n(?!v(?:cc|cuda|ml|rtc)\w{0,20}\.)")  # Escaped ones, but not in bin\nvcc.exe.


def explain(text: str) -> list[Diagnosis]:
    """The likeliest causes first, and none if nothing is recognised."""
    text = _cleaned(text)
    machine = Machine(read_facts(text))
    clues = {clue.cause: clue for clue in recognise(text, machine)}
    evidence = {cause: f"It says {_quoted(clue)}." for cause, clue in clues.items()}
    about_gpus = Text(text).find(knowledge.table("circumstances")["gpu"]["says"])
    # The local toolkit is nothing to a wheel, which brings its own CUDA, or to an error of the driver.
    layers = {causes()[cause][0] for cause in clues}
    toolkit_unused = machine.facts.results.frameworks or (layers and not layers & {"toolchain", "framework"})
    for _, finding in rules.findings(machine):
        if not finding.cause:
            continue
        incidental = "nvcc" in (finding.chain or ()) and toolkit_unused
        blanks = {name: str(value) for name, value in finding.blanks.items() if value}
        if clue := clues.get(finding.cause):
            score = clue.score + (_FAULT_BONUS if finding.status == "fail" else _WARNING_BONUS)
            clues[clue.cause] = replace(clue, score=score, blanks={**blanks, **clue.blanks})
            evidence[clue.cause] += f" {finding.detail}"
        elif finding.status == "fail" and about_gpus and not incidental:
            clues[finding.cause] = Clue(finding.cause, _FAULT_ALONE, _FAULT_ALONE, (), blanks)
            evidence[finding.cause] = finding.detail
    if not (ranked := sorted(clues.values(), key=lambda clue: -clue.score)):
        ranked = guess(text, machine)
        evidence = {clue.cause: f"This is a guess, from {_quoted(clue)} alone." for clue in ranked}
    shown = (clue for clue in ranked[:_MOST] if clue.score >= _LEAST_SHARE * ranked[0].score)
    return [_diagnosis(clue, evidence[clue.cause], machine) for clue in shown]


def explain_status(backend: str, message: str, status: int) -> Diagnosis:
    """The likeliest cause of an error that a driver gave Trivet itself."""
    clues = recognise(message, Machine(Facts()), (backend, status))
    return diagnose(clues[0].cause if clues else "vulkan-failed" if backend == "vulkan" else "unrecognised")


def _cleaned(text: str) -> str:
    """As it was first printed: without colours, JSON's, HTML's and URLs' escapes, quoting or repeated lines."""
    text = _ESCAPES.sub("", text.replace("\0", ""))
    text = html.unescape(re.sub(r"&#(?=\w{9})", "", text)).replace("\xa0", " ").replace("\t", " ")
    lines = _NEWLINES.sub("\n", unquote(text) if "%20" in text else text).splitlines()
    return "\n".join(dict.fromkeys(line.lstrip("> ") for line in lines))


def _quoted(clue: Clue) -> str:
    return " and ".join(f'"{quote}"' for quote in clue.quotes)


def _diagnosis(clue: Clue, evidence: str, machine: Machine) -> Diagnosis:
    """A toolkit must suit the architecture that the build asked for, which need not be the GPU's."""
    target = re.search(r"(?:sm|compute)_\d{2,3}", evidence)
    if target and clue.cause.startswith("toolkit-"):
        blanks = {**clue.blanks, **machine.blanks(knowledge.capability_of(target[0]))}
    else:
        blanks = {**machine.blanks(cuda=clue.blanks.get("release")), **clue.blanks}
    return diagnose(clue.cause, evidence, blanks)
