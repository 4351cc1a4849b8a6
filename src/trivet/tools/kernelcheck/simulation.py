"""Checks a kernel with no GPU, at each size in turn."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trivet.compiler.codegen.programs import ProgramError
from trivet.errors import ToolchainError, UsageError
from trivet.tools.kernelcheck import compare, instrument
from trivet.tools.kernelcheck.declarations import TranslationUnit
from trivet.tools.kernelcheck.launch import BoundCase, Parameter, bind
from trivet.tools.kernelcheck.program import HostProgram, SimulationResult
from trivet.tools.kernelcheck.report import Finding, Run
from trivet.tools.kernelcheck.sizes import AWKWARD, SizeSweep
from trivet.tools.kernelcheck.source import Source
from trivet.tools.kernelcheck.spec import Case, Spec

CHECKS = (*compare.KINDS, "out-of-bounds", "misaligned", "race", "unset-read", "divergent-barrier", "hang")

_POISONS = (0xFF, 0x7B, 0xFB, 0x00)  # As floats: a NaN, a vast number of each sign, and zero.
_WORK, _BYTES = 1.5e9, 16 << 20  # The budgets for one default size.
_MAX_BYTES = 128 << 20  # The shadow memory for an array takes up to 16 times its size.


@dataclass(frozen=True)
class Dialect:
    defines: Mapping[str, int]
    lanes: int = 32
    hip: bool = False

    @property
    def options(self) -> list[str]:
        """The macros that configure native/device.h."""
        return [f"-DTRIVET_LANES={self.lanes}", *["-DTRIVET_HIP"] * self.hip]


class Simulation:
    """A kernel built for the simulator. If it can't be simulated, this still gives its parameters for a GPU run."""

    def __init__(self, source: Source, spec: Spec, dialect: Dialect, folder: Path, time_limit: float) -> None:
        self.source, self.spec, self._dialect, self.folder, self.time_limit = source, spec, dialect, folder, time_limit
        self.unit = TranslationUnit(source.preprocess(dialect.defines, spec.kernel))
        self.kernel = self.unit.wanted_kernel()
        self.obstacle: Finding | None = None
        self.rejection: str | None = None  # The host compiler's log, if it rejected the kernel.
        self._needed = self.unit.needed_by([self.kernel])
        if found := instrument.unmodelled(self._needed):
            self.obstacle = _unmodelled(Finding("", found[0], source.line(found[1].file, found[1].line)))
        else:
            try:
                self._program = self._build(bodies=True)
            except ProgramError as error:
                self.rejection = error.log
                self.obstacle = Finding("unmodelled", f"the simulator can't compile it: {source.errors(error.log)[0]}")
        if self.obstacle:
            try:
                self._program = self._build(bodies=False)
            except ProgramError as error:
                if found:  # The simulator can't even compile its parameters.
                    raise ToolchainError(f"{self.kernel} was NOT checked: {self.obstacle.message}.") from None
                raise source.rejection(error.log) from None
        self._parameters = self._describe()

    def bind(self, case: Case) -> BoundCase:
        variables = {name for each in self._needed if each.is_symbol for name in each.names}
        if unknown := [name for name in case.symbols if name.rpartition("::")[2] not in variables]:
            raise UsageError(
                f"`symbols` names {unknown[0]!r}, but the kernel uses no such __constant__ or __device__ variable. "
                f"It uses: {', '.join(sorted(variables)) or 'none'}."
            )
        return bind(case, self._parameters)

    def check(self, name: str) -> Run:
        run = Run(name, CHECKS, obstacle=self.obstacle)
        sweep = SizeSweep(self.spec, run, AWKWARD)
        for launch in map(self.bind, sweep):
            if run.obstacle:  # One case is bound first, so that mistakes in the spec are still reported.
                break
            findings, notes, work = self._judge(launch)
            run.obstacle = next((_unmodelled(each) for each in findings if each.kind == "unmodelled"), None)
            run.add([each for each in findings if each.kind != "unmodelled"], notes)
            run.sizes += [launch.size] * (not run.obstacle)
            if work is None:  # The launch was cut short, so the cost of larger sizes can't be forecast.
                break
            sweep.spent(launch.size, work / _WORK, launch.nbytes / _BYTES)
        if run.findings and not self.spec.sizes:
            self._bisect(run)
        return run

    def _bisect(self, run: Run) -> None:
        """Bisect between the first size that failed and the one before it."""
        failing, kinds = run.findings[0].size or 0, {each.kind for each in run.findings}
        passing = max((size for size in run.sizes if size < failing), default=failing)
        while failing - passing > 1 and "hang" not in kinds:
            middle = (passing + failing) // 2
            try:
                found = [each for each in self._judge(self.bind(self.spec.case(middle)))[0] if each.kind in kinds]
            except UsageError:  # The spec never promised to take this size.
                return
            passing, failing = (passing, middle) if found else (middle, failing)
            run.findings, later = [], run.findings
            run.add([*found, *later], [])

    def _judge(self, launch: BoundCase) -> tuple[list[Finding], list[Finding], int | None]:
        """Simulate a launch. Return its findings, its notes and its work, which is None if it was cut short."""
        if launch.nbytes > _MAX_BYTES:
            return [Finding("unmodelled", f"arrays of more than {_MAX_BYTES >> 20} MiB", None, launch.size)], [], None
        outcome, found = self._launch(launch, _POISONS[0])
        notes = [Finding("printf", outcome.printed.rstrip(), None, launch.size)] if outcome.printed else []
        early = found.pop("early-return", None)
        if index := found.pop("bad-index", None):
            found.setdefault("out-of-bounds", replace(index, kind="out-of-bounds"))
        if found.keys() == {"unset-read"}:
            harmless = {"unset-read", "early-return"}
            if all(self._launch(launch, poison)[1].keys() <= harmless for poison in _POISONS[1:]):
                unset = found.pop("unset-read")
                notes.append(replace(unset, message=f"{unset.message}, but no result depends on it"))
        if early and "unset-read" in found:  # The thread that returned probably left that memory unset.
            found = {"divergent-barrier": replace(early, kind="divergent-barrier"), **found}
        elif early:
            notes.append(replace(early, message=f"{early.message}, which GPUs since Volta allow"))
        if found.keys() & compare.KINDS:
            unset_names = [
                each.names[0] for each in self._needed if "__constant__" in each.head and not each.head & {"=", "{"}
            ]
            if missing := {*unset_names} - {name.rpartition("::")[2] for name in launch.symbols}:
                notes.append(Finding("symbols", f"`{min(missing)}` is all zeros. Set it with `symbols` in the case"))
        return list(found.values()), notes, outcome.work

    def _launch(self, launch: BoundCase, poison: int) -> tuple[SimulationResult, dict[str, Finding]]:
        outcome = self._program.run(launch, poison, self.time_limit)
        findings = list(outcome.findings)
        if outcome.results is not None:
            findings += compare.compare(
                launch, outcome.results, lambda a, b: self._program.line(int(outcome.writers[a][b]))
            )
        return outcome, {each.kind: each for each in findings}

    def _build(self, bodies: bool) -> HostProgram:
        text = instrument.host_unit(self.unit.needed_by([self.kernel], bodies), self.kernel)
        try:
            return HostProgram(text, self._dialect.options, self.source, self.folder)
        except ProgramError as error:
            if "always_inline" not in error.log:
                raise
            return HostProgram(text, [*self._dialect.options, "-DTRIVET_RECURSIVE"], self.source, self.folder)

    def _describe(self) -> list[Parameter]:
        wanted = self.kernel.partition("<")[0].rpartition("::")[2]
        names = instrument.parameter_names(next(each for each in self.unit.kernels if wanted in each.names))
        types = self._program.parameters()
        names = names if len(names) == len(types) else [""] * len(types)
        return [Parameter(name or f"args[{index}]", *types[index]) for index, name in enumerate(names)]


def _unmodelled(finding: Finding) -> Finding:
    return replace(finding, kind="unmodelled", message=f"the simulator does not model {finding.message}")
