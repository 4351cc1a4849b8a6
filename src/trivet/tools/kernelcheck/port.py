"""`trivet kernel port`: translate to HIP, build the result for AMD's GPUs, and check it at both of their widths."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trivet.compiler.codegen.hip_clang import HipClang
from trivet.compiler.codegen.programs import ProgramError, scratch_folder
from trivet.errors import UsageError
from trivet.support.files import atomic_write
from trivet.targets import Target
from trivet.targets.amd import AMD
from trivet.tools.kernelcheck import hazards, hipify
from trivet.tools.kernelcheck.declarations import TranslationUnit, flatten
from trivet.tools.kernelcheck.report import Finding, Run
from trivet.tools.kernelcheck.simulation import Dialect, Simulation
from trivet.tools.kernelcheck.source import NATIVE, Source, render
from trivet.tools.kernelcheck.spec import Spec
from trivet.tools.kernelcheck.tokens import closing, words

DEFAULT_TARGETS = ("gfx942", "gfx1100")

_BUILT_IN = re.compile(
    r"(__)?(half|float|double|u?int|char|hip_bfloat16)\d*(_t)?|unsigned|short|long|bool|true|false|size_t"
)


@dataclass(frozen=True)
class Build:
    target: str
    lanes: int
    kernels: list[str]
    parsed_only: list[str]  # Templates that nothing instantiates.
    nbytes: int  # The size of the code object.
    errors: list[str]


@dataclass(frozen=True)
class Port:
    output: str
    findings: list[Finding]
    builds: list[Build]
    runs: list[Run]

    @property
    def verdict(self) -> str:
        """A finding about lanes fails the port, unless the kernel passed its checks at both widths."""
        verdicts = {run.verdict for run in self.runs}
        unresolved = [each for each in self.findings if each.kind not in hazards.LANE_KINDS or verdicts != {"passed"}]
        if unresolved or "failed" in verdicts or any(build.errors for build in self.builds):
            return "failed"
        return "incomplete" if "incomplete" in verdicts else "passed"


def port(path: Path, output: Path, targets: Sequence[str], spec: Spec | None, time_limit: float = 10) -> Port:
    if unknown := [name for name in targets if name not in AMD]:
        raise UsageError(f"There is no AMD target {unknown[0]!r}. Choose from: {', '.join(AMD)}.")
    source = Source(path)
    inputs = [*(file.path for file in source.files), *([spec.path] if spec else [])]
    if output.exists() and any(map(output.samefile, inputs)):
        raise UsageError(f"{output} is one of the inputs. Name another file with -o.")
    findings = hazards.find(source.files)
    for file in source.files:
        file.text = hipify.translate(file.text)
    with atomic_write(output) as written:
        written.write(hipify.single_file(source).encode("utf-8", "surrogateescape"))
    builds = [_build(source, AMD[name], spec) for name in dict.fromkeys(targets)]
    runs = [_check(source, AMD[name], spec, time_limit) for name in ("gfx1100", "gfx942")] if spec else []
    return Port(str(output), findings, builds, runs)


def _dialect(target: Target) -> Dialect:
    flags = "__HIP__", "__HIPCC__", "__HIP_PLATFORM_AMD__", "__HIP_DEVICE_COMPILE__", f"__{target.isa}__"
    widths = "__AMDGCN_WAVEFRONT_SIZE", "__AMDGCN_WAVEFRONT_SIZE__"
    family = {f"__GFX{target.isa[3:-2]}__": 1}
    return Dialect(
        {**dict.fromkeys(flags, 1), **dict.fromkeys(widths, target.subgroup), **family}, target.subgroup, True
    )


def _check(source: Source, target: Target, spec: Spec, time_limit: float) -> Run:
    with scratch_folder() as folder:
        simulation = Simulation(source, spec, _dialect(target), folder, time_limit)
        return simulation.check(f"simulator at {target.subgroup} lanes")


def _build(source: Source, target: Target, spec: Spec | None) -> Build:
    dialect = _dialect(target)
    unit = TranslationUnit(source.preprocess(dialect.defines, spec.kernel if spec else ""))
    instances = sorted({*_launched(unit), *([unit.wanted_kernel()] if spec else [])})
    plain = {each.scope + each.names[0] for each in unit.kernels if "template" not in each.head}
    templates = {each.scope + each.names[0] for each in unit.kernels} - plain
    kept = "".join(
        f"__attribute__((used)) auto trivet_{number} = &::{name};\n" for number, name in enumerate(instances)
    )
    code = render(flatten(unit.needed_by([*plain, *templates, *instances])))
    text = f'#include "amd.h"\n{code}#line 1 "launches"\n{kept}'
    options = [*dialect.options, f"-I{NATIVE}", "-w", "-Wno-c++11-narrowing"]
    try:
        nbytes, errors = len(HipClang().build(text, target, options, complete=False)), []
    except ProgramError as error:
        nbytes, errors = 0, source.errors(error.log)
    parsed_only = sorted(templates - {name.partition("<")[0] for name in instances})
    return Build(target.name, target.subgroup, sorted({*plain, *instances}), parsed_only, nbytes, errors)


def _launched(unit: TranslationUnit) -> set[str]:
    """The template instances that host code launches, if their arguments are also valid outside that code."""
    known = {name for each in unit.declarations for name in each.names}
    scopes = {each.names[0]: each.scope for each in unit.kernels}
    found, tokens = set(), unit.tokens
    for index, token in enumerate(tokens[:-1]):
        if token.text in scopes and tokens[index + 1].text == "<":
            end = closing(tokens, index + 1) + 1
            names = [each.text for each in tokens[index + 1 : end] if each.kind == "name"]
            if words(tokens[end : end + 1]) == "<<<" and all(x in known or _BUILT_IN.fullmatch(x) for x in names):
                found.add(scopes[token.text] + "".join(x.before + x.text for x in tokens[index:end]).strip())
    return found
