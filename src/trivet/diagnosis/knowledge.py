"""Compatibility of drivers, toolkits and GPUs, from the dated files in data/. None means that they don't say."""

import functools
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trivet.support.cubins import Version, cubin_runs

DATA = Path(__file__).with_name("data")


@functools.cache
def table(name: str) -> Mapping[str, Any]:
    return tomllib.loads((DATA / f"{name}.toml").read_text("utf-8"))


def version(text: str | None) -> Version:
    """Parse the version at the start of `text`. The result is empty if there is none."""
    found = re.match(r"\d{1,9}(?:\.\d{1,9}){0,3}", text or "")
    return tuple(map(int, found[0].split("."))) if found else ()


def release(text: str | None) -> str:
    """The major and minor version: 12.4 for 12.4.131."""
    return ".".join(map(str, version(text)[:2]))


@dataclass(frozen=True)
class CudaRelease:
    name: str
    oldest: str
    newest: str
    lacks: Collection[str] = ()
    gcc: int | None = None
    linux: str | None = None
    windows: str | None = None

    def targets(self, capability: str) -> bool:
        return version(self.oldest) <= version(capability) <= version(self.newest) and capability not in self.lacks


def cuda_releases() -> list[CudaRelease]:
    return [CudaRelease(name, **fields) for name, fields in table("cuda")["releases"].items()]


def cuda_release(text: str | None) -> CudaRelease | None:
    return next((known for known in cuda_releases() if known.name == release(text)), None)


def toolkits_for(capability: str) -> list[str]:
    """The CUDA releases whose nvcc targets this compute capability, oldest first."""
    return [known.name for known in cuda_releases() if known.targets(capability)] if generation(capability) else []


def driver_floor(cuda: str, platform: str) -> str | None:
    """The oldest driver that runs the cubins of this release."""
    if floors := table("cuda")["floors"].get(cuda.partition(".")[0]):
        return str(floors["windows" if platform == "windows" else "linux"])
    return paired_driver(cuda, platform)


def paired_driver(cuda: str, platform: str) -> str | None:
    known = cuda_release(cuda)
    return (known.windows if platform == "windows" else known.linux) if known else None


def cuda_of_driver(driver: str | None) -> str | None:
    """The release that came with this driver's branch."""
    for known in cuda_releases():
        if (branch := version(driver)[:1]) and branch in (version(known.linux)[:1], version(known.windows)[:1]):
            return known.name
    return None


@dataclass(frozen=True)
class Generation:
    name: str
    capabilities: Collection[str]
    first_driver: int | None = None
    last_driver: int | None = None
    module: str | None = None


def generation(capability: str | None) -> Generation | None:
    known = (Generation(name, **fields) for name, fields in table("nvidia")["generations"].items())
    return next((each for each in known if capability in each.capabilities), None)


def products(vendor: str, text: str) -> list[tuple[str, str]]:
    """Each GPU that the text names, with its compute capability or gfx target."""
    lower, found, taken = fold(text), dict[str, str](), set[int]()
    for architecture, names in table(vendor)["products"].items():
        for name in names:
            for match in re.finditer(rf"{name}(?:ti|xtx?)?(?![a-z\d]|\.\d)", lower):
                # Skip a match that is the tail of a word, an address, a path or a hash.
                if match.start() not in taken and not re.match(r"[\w/:.=]", lower[match.start() - 1 : match.start()]):
                    taken.update(range(*match.span()))
                    found.setdefault(architecture, text[match.start() : match.end()])
                    break
    return [(name, architecture) for architecture, name in found.items()]


def fold(text: str) -> str:
    """Lower the case and keep every character at its index, which `str.lower` does not guarantee."""
    return text.encode("ascii", "replace").lower().decode()


def capability_of(target: str | None) -> str | None:
    """The compute capability in a target's name: 9.0 for sm_90a and for compute_90."""
    found = re.fullmatch(r"(?:sm|compute)_(\d{1,2})(\d)[af]?", target or "")
    return found and f"{found[1]}.{found[2]}"


def runs(target: str, architecture: str, driver_cuda: str | None = None) -> bool:
    """Whether code for a target runs on a GPU of this compute capability or gfx target, under this driver."""
    if not (capability := capability_of(target)):
        name = target.partition(":")[0]
        return name == architecture or architecture in table("amd")["generic"].get(name, ())
    code, gpu = version(capability), version(architecture)
    if target.endswith("a"):
        return code == gpu
    if target.startswith("compute") and not target.endswith("f"):
        return code <= gpu
    return cubin_runs(code, gpu, version(driver_cuda))


def torch_targets(torch: str | None, cuda: str | None) -> tuple[str, ...]:
    for wheel in table("pytorch")["wheels"]:
        if release(cuda) in wheel["cuda"] and version(wheel["first"]) <= version(torch)[:2] <= version(wheel["last"]):
            return tuple(f"sm_{number}" for number in wheel["cubins"])
    return ()


def rocm_targets(rocm: str | None) -> tuple[str, ...]:
    return tuple(table("amd")["releases"].get(release(rocm), ()))


def integrated(gfx: str | None) -> bool:
    return gfx in table("amd")["integrated"]


def relative(gfx: str) -> Mapping[str, str]:
    """The `target` whose code this GPU can run, and the `override` (HSA_OVERRIDE_GFX_VERSION) for it. May be empty."""
    return dict(table("amd")["relatives"].get(gfx[:-1], {}))
