"""The facts in a bug report: nvidia-smi, collect_env, nvcc --version, dmesg, rocminfo, JSON or prose.

Where a report gives several values for one fact, the pattern for a tool's output comes before that for prose.
"""

import re
from typing import Any

from trivet.diagnosis import knowledge
from trivet.diagnosis.facts import CppCompiler, Facts, Gpu, Library, LinuxKernel, Nvidia, Soc, System, Toolkit
from trivet.diagnosis.results import FrameworkProbe, ProbeResults

_IS = r"""["'`*]{0,3}(?:[ _]version)?["'`*]{0,3} {0,40}(?:[:=|]{1,2}|is)? {0,4}["'`*]{0,3} ?v?"""
_DRIVER = r"(\d{3}(?:\.\d{2,3}){0,2})(?![\d.]?\d)"
_CUDA = r"((?:[7-9]|1\d)\.\d)(?!\d)"
_NUMBER = r"(\d{1,2}\.\d{1,2}(?:\.\d{1,2})?)"
_ON = ("enabled", "on", "true", "yes")
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "NVIDIA_DRIVER_CAPABILITIES",
    "LD_LIBRARY_PATH",
)
_TOPIC = (
    r"(?:wsl2?|docker|podman|kubernetes|k[38]s|singularity|apptainer|lx[cd]|container[ds]?|vm|mig|igpu|suspend"
    r"|integrated (?:gpu|graphics)|overclock(?:ed|ing|s)?|undervolt(?:ed|ing)?|overheating|rocm)"
)
_DENIAL = re.compile(
    rf"\b(?:no|never|(?:not|\w{{2,5}}n't)(?: us(?:e|ing)| running (?:in|on))?|disabled)(?: an?| any| the)? {_TOPIC}\b"
    rf"|\b{_TOPIC}(?:[ _]mode| version| used to build pytorch)?(?: is)?[^\w.,]{{1,40}}"
    r"(?:(?:no|none|null|false|n/a|0)(?![ .]?\w)|disabled|off\b|could not collect)"
    r"|\bmig m\.|\bmig mode\s{1,20}current {0,60}: (?:disabled|n/a)",  # In nvidia-smi's output for every GPU.
    re.IGNORECASE,
)


class _BugReport:
    def __init__(self, text: str) -> None:
        self.text, self.folded = text, knowledge.fold(text)

    def first(self, *patterns: str) -> str | None:
        """The group of the first pattern that matches, or its whole match if it has no group."""
        for pattern in patterns:
            if found := re.search(pattern, self.folded):
                return self.text[slice(*found.span(found.lastindex or 0))]
        return None

    def every(self, pattern: str) -> list[Any]:
        return list(dict.fromkeys(re.findall(pattern, self.folded)))


def affirmed(text: str) -> str:
    """Remove the mentions that deny something, such as "Docker: no" and "MIG is disabled"."""
    return _DENIAL.sub(" ", text)


def read_facts(text: str) -> Facts:
    report = _BugReport(affirmed(text))
    variables = _variables(report)
    jetson = report.first("jetson", r"jetpack(?! compose)", r"\d-tegra", r"l4t\b", "agx (?:orin|xavier)")
    secure_boot = report.first(rf"secure[ _-]?boot{_IS}(enabled|on|true|yes|disabled|off|false|no)\b")
    rocm = report.first(rf"rocm(?<!\+rocm){_IS}-?{_NUMBER}")
    gcc = report.first(
        r"gcc \([^()\n]{1,60}\) (\d{1,2}\.\d)", rf"gcc{_IS}(?:\([^()\n]{{1,60}}\) )?(\d{{1,2}})(?![\d_])"
    )
    return Facts(
        system=_system(report),
        soc=Soc(chip="nvidia") if jetson else None,
        gpus=(*_nvidia_gpus(report), *_amd_gpus(report)) or None,
        nvidia=_nvidia(report),
        kernel=LinuxKernel(secure_boot=secure_boot.lower() in _ON if secure_boot else None),
        libraries=_libraries(variables),
        toolkits=_toolkits(report),
        rocm=(Toolkit(version=rocm),) if rocm else None,
        compiler=CppCompiler("gcc", gcc) if gcc and not report.first("ccbin", "cudahostcxx") else CppCompiler(),
        variables=variables,
        results=ProbeResults(frameworks=_torch(report)),
    )


def _system(report: _BugReport) -> System:
    wsl = report.first(r"wsl2?\b", "windows subsystem for linux")
    linux = report.first("linux", "ubuntu", "debian", "fedora", "centos", "/usr/", "/home/", r"\.so\b")
    windows = report.first(r"windows(?: ?1[01]|\b)", r"[c-f]:\\", r"\.dll", "wddm")
    mac = report.first("macos", "macbook", "mac os", "darwin", r"apple (?:m\d|silicon)", "moltenvk")
    engine = r"(?:docker(?:file)?|podman|kubernetes|k[38]s|singularity|apptainer|lx[cd])\b"
    container = report.first(engine, r"container(?<![\w/.]container)[ds]?\b(?!\.py)")
    return System(
        os="linux" if wsl or linux else "windows" if windows else "darwin" if mac else None,
        machine=report.first("aarch64"),
        wsl=2 if wsl else None,
        container=container and container.lower(),
    )


def _nvidia_gpus(report: _BugReport) -> list[Gpu]:
    """The NVIDIA GPUs in a report. Their number is known only from a tool's numbered list."""
    rows = r"\| {1,4}(\d{1,2})  ([a-z][^|\n]{3,40}?) {1,24}(?:on|off|wddm|tcc) {1,3}\|"
    listed = dict(report.every(rows) or report.every(r"gpu (\d{1,2}): ((?:nvidia|tesla|geforce|quadro) [^\n(]{2,40})"))
    named = [Gpu("nvidia", name, capability=found) for name, found in knowledge.products("nvidia", report.text)]
    stated = report.first(r"with cuda capability (sm_\d{2,3})")
    capability = knowledge.capability_of(stated) or report.first(
        rf"(?:compute[ _]?|of cuda )capability{_IS}(\d{{1,2}}\.\d)(?=[,.]? ?(?:\n|vmm|$|[)\"';]))"
    )
    gpus = [Gpu("nvidia", name.strip().upper(), index=int(index)) for index, name in listed.items()]
    if not any(knowledge.products("nvidia", gpu.name or "") for gpu in gpus):
        gpus += named
    if capability and not named:
        gpus.append(Gpu("nvidia", capability=capability))
    return gpus or [Gpu("nvidia")] * bool(report.first("geforce", r"nvidia-smi \d", rf"gpu{_IS}nvidia"))


def _amd_gpus(report: _BugReport) -> list[Gpu]:
    """The AMD GPUs in a report. A list of gfx targets is ignored, as it describes a build and not the machine."""
    named = knowledge.products("amd", report.text)
    targets = report.every(r"gfx(?<![;,_]gfx)(?:\d{3,4}|9\d[a-f])(?![\w;]|, ?'?gfx)")
    stated = report.every(r"(?:name: {1,40}|gpu arch ?: |gpu_type=)(gfx[\da-f]{3,4})\b")
    found = dict.fromkeys(stated or [gfx for _, gfx in named] or targets[: len(targets) == 1])
    discrete = report.first(
        r"radeon(?:\(tm\))? (?:rx|pro|vii|r9)", "amd instinct", "amd gpu", rf"gpu{_IS}(?:amd|radeon)"
    )
    return [Gpu("amd", gfx=gfx) for gfx in found] or [Gpu("amd")] * bool(discrete)


def _nvidia(report: _BugReport) -> Nvidia:
    loaded = report.first(
        rf"kernel module (?:for \w{{1,10}} {{1,3}}| |has the version ){_DRIVER}", rf"kernel[ _]module{_IS}{_DRIVER}"
    )
    running = report.first(rf"driver version: {_DRIVER} {{1,20}}cuda version")
    library = report.first(rf"nvml library version: {_DRIVER}", rf"client has the version {_DRIVER}")
    mentioned = report.first(rf"driver{_IS}[r-]?{_DRIVER}")
    module = report.first(r"nvidia unix (open kernel|x86_64 kernel|aarch64 kernel) module")
    encoded = report.first(r"too old \(found version (\d{4,5})\)")
    cuda = report.first(
        rf"driver version ?: [\d.]{{3,12}}\s{{1,40}}cuda version {{0,60}}: {_CUDA}",
        rf"driver[ _]cuda{_IS}{_CUDA}",
        rf"nvidia-smi (?:shows|reports|says) cuda{_IS}{_CUDA}",
    )
    return Nvidia(
        module_version=running or loaded or (None if library else mentioned),
        library_version=library if loaded else None,
        open_module=module.lower().startswith("open") if module else None,
        cuda_version=f"{int(encoded) // 1000}.{int(encoded) % 1000 // 10}" if encoded else cuda,
        nvml=True if running else None,
    )


def _toolkits(report: _BugReport) -> tuple[Toolkit, ...] | None:
    found = report.first(
        rf"detected cuda version \({_CUDA}",
        rf"cuda compiler identification is nvidia {_CUDA}",
        rf"cuda compilation tools, release {_CUDA}",
        rf"cuda runtime version {{0,20}}: {_CUDA}",  # collect_env asks nvcc.
        rf"toolkit(?<!container.toolkit)(?<!cudatoolkit){_IS}{_CUDA}",
        rf"nvcc{_IS}{_CUDA}",
        rf"cuda[-/\\]v?{_CUDA}[/\\]bin[/\\]nvcc",
    )
    return (Toolkit(version=found, on_path=True),) if found else None


def _torch(report: _BugReport) -> tuple[FrameworkProbe, ...]:
    name = r"torch(?:\.__version__)?"
    release = report.first(
        rf"pytorch version {{0,20}}: {_NUMBER}", rf"{name}{_IS}-? {{0,40}}([12]\.\d{{1,2}}(?:\.\d)?)"
    )
    tag = report.first(rf"{name}{_IS}-? {{0,40}}{_NUMBER}[\w.]{{0,14}}(?: ?\+ ?|,? \(?)(cpu|cu\d{{2,3}}|rocm)")
    cuda = report.first(
        rf"cuda used to build pytorch {{0,20}}: {_CUDA}",
        rf"used to compile\s{{1,3}}pytorch \({_CUDA}",
        rf"torch[^\n]{{0,20}} (?:built|compiled) (?:with|for) cuda {_CUDA}",
        rf"torch(?:\.version\.|_)cuda{_IS}{_CUDA}",
    )
    supported = report.first(r"pytorch install supports cuda capabilities ([\w ]{5,200})") or ""
    tag = (tag or "").lower()
    if tag.startswith("cu"):
        cuda = f"{tag[2:-1]}.{tag[-1]}"
    build = "cuda" if cuda or supported else tag
    targets = tuple(word for word in supported.split() if knowledge.capability_of(word))
    return (FrameworkProbe("torch", "", release, build, cuda, architectures=targets),) if build else ()


def _variables(report: _BugReport) -> dict[str, str]:
    """Many logs print an unset variable as `NAME:` and nothing, so only `=` or quotes can show an empty one."""
    found = {}
    for name in _VARIABLES:
        start = rf"""{name.lower()}["']?\]?"""
        value = report.first(
            rf"""{start} ?[:=] ?["']([^"'\n]{{0,2000}})["']""",
            rf"{start}(?: ?= ?|: ?| is set to | is )(-?\d[\d,.]{{0,60}}|[/$]\S{{1,2000}}|all|compute[a-z,]{{0,60}})",
            rf"{start}=()(?:\s|$)",
        )
        if value is not None and (value[:1] not in ("$", "{", "%", ",") or name == "LD_LIBRARY_PATH"):
            found[name] = value.rstrip(".")
    return found


def _libraries(variables: dict[str, str]) -> tuple[Library, ...] | None:
    for folder in re.split(r"[:\s]", variables.get("LD_LIBRARY_PATH", "")):
        if folder.rstrip("/").endswith("/stubs"):
            stub = Library("libcuda.so", f"{folder.rstrip('/')}/libcuda.so", source="LD_LIBRARY_PATH", kind="stub")
            return (stub,)
    return None
