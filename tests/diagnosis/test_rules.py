"""The doctor's rules: healthy machines raise no fault, and each broken one has exactly one root cause."""

import datetime
import re
from dataclasses import replace
from pathlib import Path

import pytest

from trivet.diagnosis import knowledge, rules
from trivet.diagnosis import results as live
from trivet.diagnosis.catalogue import causes
from trivet.diagnosis.facts import (
    CppCompiler,
    DeviceNode,
    DkmsModule,
    Facts,
    Gpu,
    Health,
    Icd,
    Library,
    LinuxKernel,
    Nvidia,
    Soc,
    System,
    Toolkit,
    Vulkan,
)
from trivet.diagnosis.results import BackendProbe, DeviceProbe, Failure, FrameworkProbe, Link, ProbeResults, ProbeStep
from trivet.diagnosis.rules import judge
from trivet.targets import cuda_targets

STEPS = ("properties", "memory", "kernel", "host bandwidth", "device bandwidth", "matmul", "streams", "nvcc")
CARD = Gpu(
    "nvidia",
    "NVIDIA H100 PCIe",
    "0000:01:00.0",
    driver="nvidia",
    index=0,
    capability="9.0",
    compute_mode="default",
    link=Link(1, 16, 5, 16),
    health=Health(0, 40, 90, 60, 350, 350, (), True, 3, 0, False, False, 2, 0),
)
DEVICE = DeviceProbe(
    "cuda:0",
    "NVIDIA H100 PCIe",
    architecture="sm_90",
    pci_address=CARD.address,
    steps=tuple(map(ProbeStep, STEPS)),
    upload_bytes_per_second=52e9,
    download_bytes_per_second=50e9,
    link=Link(5, 16, 5, 16, 63e9),
    copy_bytes_per_second=1.8e12,
    memory_bytes_per_second=2e12,
    stream_speedup=3.8,
)
TORCH = FrameworkProbe("torch", "python", "2.9.0", "cuda", "12.8", architectures=("sm_80", "sm_90"), ran_on="gpu")
LIBCUDA = Library("libcuda.so.1", "/usr/lib/libcuda.so.1", "570.86.10", "system")
ICD = Icd("/usr/share/vulkan/icd.d/nvidia_icd.json", "libGLX_nvidia.so.0", True, False)
NODES = tuple(DeviceNode(f"/dev/nvidia{name}", True, 0o666) for name in ("0", "ctl", "-uvm"))
HEALTHY = Facts(
    system=System("linux", kernel="6.8.0-45", wsl=0, container="", locked_memory=8 << 20, address_space=-1),
    gpus=(CARD, Gpu("other", "ASPEED")),
    nvidia=Nvidia("570.86.10", True, "570.86.10", "12.8", True),
    kernel=LinuxKernel(("nvidia", "nvidia_uvm"), ("nvidia",), ("nouveau",), (), False, True, (), ()),
    nodes=NODES,
    libraries=(LIBCUDA,),
    vulkan=Vulkan(True, (ICD,)),
    toolkits=(Toolkit("/usr/local/cuda-12.8", "12.8", True),),
    compiler=CppCompiler("gcc", "13.3.0"),
    results=ProbeResults((BackendProbe("cuda", devices=(DEVICE,)),), (TORCH,)),
)
RADEON = Facts(
    system=HEALTHY.system,
    gpus=(Gpu("amd", "Radeon RX 7900 XTX", driver="amdgpu", index=0, gfx="gfx1100"),),
    kernel=LinuxKernel(("amdgpu",), log=()),
    nodes=(DeviceNode("/dev/kfd", True), DeviceNode("/dev/dri/renderD128", True, driver="amdgpu")),
    libraries=(),
    rocm=(Toolkit("/opt/rocm", "6.4.1", True, ("gfx1030", "gfx1100")),),
)
EMPTY = Facts(system=HEALTHY.system, gpus=(), nodes=(), libraries=(), toolkits=(), vulkan=Vulkan(False, ()))


def changed(facts=HEALTHY, **changes):
    """The facts with some fields replaced. A dictionary as a value replaces only some fields of that record."""
    parts = {
        name: replace(getattr(facts, name), **new)
        for name, new in changes.items()
        if isinstance(new, dict) and name != "variables"
    }
    return replace(facts, **changes | parts)


def down(status=100, message="cuInit failed", facts=HEALTHY, **changes):
    """A machine on which CUDA would not start, and so neither would PyTorch."""
    torch = FrameworkProbe("torch", "python", build="cuda", failure=Failure("error", "devices", "No CUDA GPUs"))
    results = ProbeResults((BackendProbe("cuda", Failure("error", "start", message, status)),), (torch,))
    return changed(facts, results=results, **changes)


def unloaded(driver="", **kernel):
    nvidia = Nvidia(library_version="570.86.10", nvml=False, nvml_error="Driver Not Loaded")
    card = replace(CARD, driver=driver, index=None, health=Health())
    return down(gpus=(card,), nvidia=nvidia, nodes=(), kernel={"modules": (), **kernel})


def card(**changes):
    return (replace(CARD, **changes),)


def health(**changes):
    return changed(gpus=card(health=replace(CARD.health, **changes)))


def device(**changes):
    return changed(results={"backends": (BackendProbe("cuda", devices=(replace(DEVICE, **changes),)),)})


def failing(step, kind="error", message="It failed.", **changes):
    steps = (*map(ProbeStep, STEPS[: STEPS.index(step)]), ProbeStep(step, Failure(kind, step, message)))
    return changed(device(steps=steps), **changes)


def framework(**changes):
    return changed(results={"frameworks": (replace(TORCH, **{"ran_on": None, **changes}),)})


def binary(*libraries, code=(("sm_90",),), ptx=None):
    return changed(results={"binary": live.BinaryProbe("app", libraries, (live.GpuCode("app", code, ptx),))})


def needs(name, path="/lib/it", **fields):
    return live.LoadedLibrary(name, "app", path, "system", True, **fields)


def toolkit(release):
    return (Toolkit(f"/usr/local/cuda-{release}", release, True),)


DOCKER, WSL = {"container": "docker"}, {"wsl": 2}
FROM_WINDOWS = replace(LIBCUDA, path="/usr/lib/wsl/lib/libcuda.so.1", version="1.1", kind="wsl")
STUB = Library("libcuda.so", "/usr/local/cuda/lib64/stubs/libcuda.so", source="LD_LIBRARY_PATH", kind="stub")
COMPAT = Library("libcuda.so.1", "/usr/local/cuda/compat/libcuda.so.1", "550.54.15", "LD_LIBRARY_PATH", "compat")
CUDNN = Library("libcudnn.so.9", "/lib/libcudnn.so.9", "9.8.0", "system")
NOWHERE = Vulkan(True, (Icd("/nowhere.json", found=False),), "VK_DRIVER_FILES", (ICD,))
NO_LIBRARY = ProbeResults(
    tuple(BackendProbe(name, Failure("error", "load", "missing")) for name in ("cuda", "rocm", "vulkan"))
)
UNTRIED = ProbeResults()

FAULTLESS = {
    "with an idle link": changed(results=UNTRIED),
    "probed": HEALTHY,
    "without a toolkit": changed(toolkits=(), compiler=CppCompiler("")),
    "with a newer minor toolkit": changed(toolkits=toolkit("12.9"), results=UNTRIED),
    "with an older major toolkit": changed(toolkits=toolkit("11.8"), compiler={"version": "11.4"}, results=UNTRIED),
    "with an unknown toolkit": changed(toolkits=toolkit("19.4"), results=UNTRIED),
    "at its power cap": health(throttled=("power_cap",), power=350),
    "with a chosen device": changed(variables={"CUDA_VISIBLE_DEVICES": "0"}),
    "with a device chosen by UUID": changed(variables={"CUDA_VISIBLE_DEVICES": "GPU-8a3f"}),
    "without Vulkan": changed(vulkan=Vulkan(False, ())),
    "a container without /sys or a log": changed(system=DOCKER, gpus=None, kernel=LinuxKernel(), nvidia=Nvidia()),
    "forward compatible": changed(libraries=(replace(COMPAT, version="580.95.05"), LIBCUDA), results=UNTRIED),
    "WSL2": changed(
        system=WSL,
        gpus=card(driver=None),
        nvidia=Nvidia(None, None, "572.16", "12.8", True),
        kernel=LinuxKernel((), (), log=()),
        nodes=(DeviceNode("/dev/dxg", True),),
        libraries=(FROM_WINDOWS,),
        results=UNTRIED,
    ),
    "a Jetson": changed(
        EMPTY,
        soc=Soc("Jetson AGX Orin", "nvidia,tegra234", "36.4.3"),
        nvidia=Nvidia("540.4.0", True, nvml=False, nvml_error="Not Supported"),
        nodes=(DeviceNode("/dev/nvmap", True),),
        libraries=(replace(LIBCUDA, version="1.1"),),
    ),
    "an RK3588": changed(EMPTY, soc=Soc("Rock 5B", "rockchip,rk3588"), results=NO_LIBRARY),
    "AMD": RADEON,
    "AMD without ROCm": changed(RADEON, rocm=(), nodes=(DeviceNode("/dev/kfd", False),), results=NO_LIBRARY),
    "AMD as its relative": changed(
        RADEON, gpus=(Gpu("amd", gfx="gfx1031"),), variables={"HSA_OVERRIDE_GFX_VERSION": "10.3.0"}
    ),
    "Intel": changed(EMPTY, gpus=(Gpu("intel", driver="i915"),), results=NO_LIBRARY),
    "no GPU": changed(EMPTY, results=NO_LIBRARY),
    "nothing known": Facts(),
    "a covered binary": binary(needs("libcudart.so.12", toolkit="12.8"), code=(("sm_80", "compute_80"),), ptx="12.4"),
}

# The check that fails, the one root cause, and the machine.
FAULTS = [
    ("hardware.bus", "fell-off-bus", down(gpus=card(lost=True))),
    ("hardware.link", "slow-link", device(link=Link(5, 1, 5, 16))),
    ("hardware.heat", "overheating", health(temperature=93)),
    ("hardware.power", "power-brake", health(throttled=("hw_slowdown", "power_brake"))),
    ("hardware.ecc", "memory-errors", health(ecc_uncorrected=2)),
    ("hardware.ecc", "memory-errors", health(remap_failed=True)),
    ("hardware.aer", "pcie-errors", health(aer_uncorrectable=1)),
    ("hardware.log", "fell-off-bus", unloaded(log=("NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.",))),
    ("driver.wsl", "wsl-no-gpu", down(system=WSL)),
    ("driver.wsl", "wsl-linux-driver", down(facts=FAULTLESS["WSL2"], libraries=(LIBCUDA, FROM_WINDOWS))),
    ("driver.container", "container-no-gpu", down(system=DOCKER, nodes=(), libraries=())),
    ("driver.container", "container-lost-gpu", down(system=DOCKER, nodes=(replace(NODES[1], usable=False),))),
    (
        "driver.container",
        "container-capabilities",
        down(system=DOCKER, libraries=(), variables={"NVIDIA_DRIVER_CAPABILITIES": "utility"}),
    ),
    ("driver.binding", "other-driver", unloaded("nouveau")),
    ("driver.binding", "vfio", unloaded("vfio-pci")),
    (
        "driver.generation",
        "needs-proprietary-module",
        down(gpus=card(capability=None, name="GeForce GTX 1080")),
    ),
    ("driver.generation", "needs-open-module", down(gpus=card(capability="12.0"), nvidia={"open_module": False})),
    ("driver.generation", "driver-dropped-gpu", down(gpus=card(capability="6.1"), nvidia=Nvidia("590.44.01"))),
    ("driver.generation", "driver-predates-gpu", down(gpus=card(capability="12.0"), nvidia=Nvidia("550.54.14"))),
    ("driver.dkms", "module-not-built", unloaded(installed=(), dkms=(DkmsModule("nvidia", "570", ("6.8.0-40",)),))),
    ("driver.blacklist", "module-blacklisted", unloaded(blacklisted=("nvidia",))),
    ("driver.secure-boot", "secure-boot", unloaded(secure_boot=True)),
    ("driver.module", "module-not-loaded", unloaded()),
    ("driver.module", "driver-missing", changed(unloaded(installed=()), nvidia=Nvidia(), libraries=())),
    ("driver.nodes", "nvidia-permissions", down(nodes=(DeviceNode("/dev/nvidia0", False, 0o660, 44, "video"),))),
    ("driver.nodes", "nodes-missing", down(nodes=())),
    ("driver.fabric-manager", "fabric-manager", down(802, nvidia={"nvswitches": 4, "fabric_manager_running": False})),
    (
        "driver.fabric-manager",
        "fabric-manager",
        down(802, nvidia={"nvswitches": 4, "fabric_manager_version": "550.90"}),
    ),
    ("driver.libraries", "version-mismatch", down(803, nvidia={"module_version": "570.26"})),
    ("driver.libraries", "driver-missing", down(libraries=())),
    ("driver.nvml", "version-mismatch", down(nvidia={"nvml": False, "nvml_error": "Driver/library version mismatch"})),
    ("driver.uvm", "uvm", down(999, nodes=NODES[:2])),
    (
        "driver.amdgpu",
        "module-blacklisted",
        changed(RADEON, gpus=(Gpu("amd", driver=""),), kernel={"parameters": ("nomodeset",)}),
    ),
    ("driver.kfd", "amd-permissions", changed(RADEON, nodes=(DeviceNode("/dev/kfd", False, gid=109), RADEON.nodes[1]))),
    ("driver.kfd", "amd-container", changed(RADEON, system=DOCKER, nodes=())),
    ("driver.vulkan-override", "vulkan-override", changed(vulkan=NOWHERE)),
    ("driver.vulkan-override", "vulkan-override", changed(vulkan=replace(NOWHERE, loader=False, icds=(), hidden=()))),
    ("toolchain.stubs", "stub-library", changed(libraries=(STUB, LIBCUDA))),
    ("toolchain.stubs", "stub-library", down(34, libraries=(replace(STUB, name="libcuda.so.1"), LIBCUDA))),
    ("toolchain.compat", "compat-library", down(803, libraries=(COMPAT, LIBCUDA))),
    *(
        ("toolchain.visible-devices", "devices-hidden", down(variables={"CUDA_VISIBLE_DEVICES": value}))
        for value in ("", "1", "-1", "7,0", "all")
    ),
    ("toolchain.visible-devices", "devices-hidden", changed(RADEON, variables={"HIP_VISIBLE_DEVICES": "2"})),
    ("toolchain.address-space", "address-space", down(2, system={"address_space": 4 << 30})),
    ("toolchain.gfx-override", "rocm-override", changed(RADEON, variables={"HSA_OVERRIDE_GFX_VERSION": "10.3.0"})),
    ("toolchain.gfx", "rocm-target", changed(RADEON, gpus=(Gpu("amd", gfx="gfx1031"),))),
    ("toolchain.driver", "driver-too-old", failing("nvcc", toolkits=toolkit("13.0"))),
    ("toolchain.capability", "toolkit-too-old", failing("nvcc", toolkits=toolkit("11.5"))),
    (
        "toolchain.capability",
        "toolkit-dropped-gpu",
        changed(gpus=card(capability="3.7"), nvidia=Nvidia(), results=UNTRIED),
    ),
    ("toolchain.compiler", "host-compiler-too-new", failing("nvcc", compiler={"version": "15.1"})),
    ("toolchain.compiler", "host-compiler-missing", failing("nvcc", compiler=CppCompiler(""))),
    ("runtime.mode", "device-busy", down(46, gpus=card(compute_mode="prohibited"))),
    ("runtime.mode", "mig", down(gpus=card(mig=True))),
    ("runtime.start", "fabric-manager", down(802)),
    ("runtime.start", "unrecognised", down(555)),
    ("runtime.device", "driver-hung", failing("memory", "timeout")),
    ("runtime.device", "wrong-results", failing("kernel", "wrong")),
    ("runtime.device", "nvcc-failed", failing("nvcc")),
    (
        "runtime.device",
        "glibc-headers",
        failing("nvcc", message='exception specification is incompatible with that of previous function "cospi"'),
    ),
    (
        "runtime.device",
        "overheating",
        device(steps=(ProbeStep("stress"),), stress=live.Stress(60, 9, 0, throttles=("hw_thermal",))),
    ),
    ("framework.build", "torch-cpu-build", framework(build="cpu", build_version=None, ran_on="cpu")),
    ("framework.build", "framework-other-vendor", framework(build="rocm")),
    ("framework.build", "driver-too-old", framework(build_version="13.0", ran_on="cpu")),
    ("framework.architectures", "torch-too-old-for-gpu", framework(architectures=("sm_75", "sm_86"))),
    ("framework.architectures", "torch-dropped-gpu", framework(architectures=("sm_100", "compute_120"))),
    ("framework.operation", "framework-failed", framework(ran_on="cpu")),
    (
        "framework.operation",
        "cudnn-missing",
        framework(failure=Failure("error", "import", "libcudnn.so.9: cannot open shared object")),
    ),
    ("framework.binary-libraries", "library-missing", binary(needs("libcublas.so.11", None))),
    ("framework.binary-libraries", "stub-library", binary(needs("libcuda.so.1", stub=True))),
    (
        "framework.binary-toolkits",
        "toolkits-mixed",
        binary(needs("libcudart.so.12", toolkit="12"), needs("libcufft.so.10", toolkit="11.8")),
    ),
    ("framework.binary-toolkits", "driver-too-old", binary(needs("libcudart.so.13", toolkit="13"))),
    ("framework.binary-code", "no-code-for-gpu", binary(code=(("sm_100",),))),
    ("framework.binary-code", "no-code-for-gpu", binary(code=(("sm_100", "compute_100"),), ptx="12.8")),
    ("framework.binary-code", "ptx-too-new", binary(code=(("sm_80", "compute_80"),), ptx="12.9")),
]

# These are faults only where the back end is required.
REQUIRED = [
    ("hardware.required", "no-gpu", FAULTLESS["no GPU"], "cuda"),
    ("hardware.required", "not-nvidia", FAULTLESS["an RK3588"], "cuda"),
    ("toolchain.rocm", "rocm-missing", changed(RADEON, rocm=(), results=NO_LIBRARY), "rocm"),
    ("driver.vulkan-loader", "vulkan-loader", FAULTLESS["Intel"], "vulkan"),
    (
        "driver.vulkan-drivers",
        "vulkan-no-driver",
        changed(vulkan=Vulkan(True, (replace(ICD, software=True),))),
        "vulkan",
    ),
    (
        "driver.vulkan-drivers",
        "vulkan-broken-icd",
        changed(vulkan=Vulkan(True, (replace(ICD, found=False),))),
        "vulkan",
    ),
]

WARNINGS = [
    ("hardware.link", device(link=Link(5, 8, 5, 16))),
    ("hardware.power", health(power_limit=200)),
    ("hardware.log", changed(kernel={"log": ("NVRM: Xid (PCI:0000:01:00): 31, pid=9, name=python, MMU Fault",)})),
    ("driver.binding", changed(gpus=(CARD, *card(driver="vfio-pci", index=None, address="0000:02:00.0")))),
    ("toolchain.toolkits", changed(toolkits=(*HEALTHY.toolkits, Toolkit("/opt/cuda", "11.8", named=True)))),
    (
        "toolchain.shadowing",
        changed(libraries=(LIBCUDA, replace(CUDNN, version="9.1.0", source="LD_LIBRARY_PATH"), CUDNN)),
    ),
    ("toolchain.visible-devices", changed(variables={"CUDA_VISIBLE_DEVICES": "0,1"})),
    ("toolchain.visible-devices", changed(EMPTY, variables={"CUDA_VISIBLE_DEVICES": ""})),
    ("toolchain.variables", changed(variables={"CUDA_LAUNCH_BLOCKING": "1"})),
    ("toolchain.locked-memory", changed(kernel={"modules": ("nvidia", "ib_uverbs")})),
    ("toolchain.integrated-gpu", changed(RADEON, gpus=(*RADEON.gpus, Gpu("amd", gfx="gfx1036")))),
    ("toolchain.compiler", changed(compiler={"version": "15.1"})),  # nvcc was seen to work all the same.
    ("runtime.device", device(upload_bytes_per_second=3e9)),
    ("runtime.device", device(copy_bytes_per_second=4e11)),
    ("runtime.device", device(stream_speedup=1.0)),
    ("framework.build", framework(name="onnxruntime", build="cpu", build_version=None, architectures=(), ran_on="cpu")),
    ("framework.binary-code", binary(code=(("sm_90",), ("sm_100a",)))),
]


def checks_with(report, status):
    return [check.id.partition(":")[0] for check in report.checks if check.status == status]


@pytest.mark.parametrize("name", FAULTLESS)
def test_a_healthy_machine(name):
    report = judge(FAULTLESS[name])
    assert report.healthy
    assert checks_with(report, "fail") + checks_with(report, "warn") == []
    assert len({check.id for check in report.checks}) == len(report.checks) > 0


@pytest.mark.parametrize(("check", "cause", "facts"), FAULTS, ids=[f"{check}-{cause}" for check, cause, _ in FAULTS])
def test_a_fault_is_the_one_root_cause(check, cause, facts):
    report = judge(facts)
    assert ([diagnosis.id for diagnosis in report.diagnoses], checks_with(report, "fail")) == ([cause], [check])
    assert [each.fix for each in report.checks if each.status == "fail"] == [report.diagnoses[0].fix]


@pytest.mark.parametrize(("check", "cause", "facts", "backend"), REQUIRED, ids=[case[1] for case in REQUIRED])
def test_a_required_back_end(check, cause, facts, backend):
    assert judge(facts).healthy
    report = judge(facts, [backend])
    assert ([diagnosis.id for diagnosis in report.diagnoses], checks_with(report, "fail")) == ([cause], [check])


@pytest.mark.parametrize(("check", "facts"), WARNINGS, ids=[check for check, _ in WARNINGS])
def test_a_warning_is_no_fault(check, facts):
    report = judge(facts)
    assert (report.healthy, checks_with(report, "warn")) == (True, [check])


def test_every_rule_has_a_case_that_fires_it():
    fired = {case[0] for case in (*FAULTS, *REQUIRED, *WARNINGS)}
    assert {rule.id for rule in rules.RULES} - fired == {"hardware.gpu"}  # It only lists what is there.


def test_what_a_fault_blocks_is_skipped_and_says_by_what():
    checks = {check.id: check for check in judge(unloaded("nouveau")).checks}
    for name in ("driver.module", "runtime.start:cuda", "runtime.device:cuda:kernel", "framework.operation:torch"):
        assert (checks[name].status, checks[name].detail) == ("skip", "Blocked by driver.binding.")
    assert checks["toolchain.compiler"].status == "pass"  # It needs no driver.


def test_a_library_that_only_looks_like_the_stub_is_judged_by_what_it_does():
    def found(facts):
        return [each.id for each in judge(facts).diagnoses]

    small = tuple(replace(STUB, name=name) for name in ("libcuda.so.1", "libnvidia-ml.so.1"))
    hung = ProbeResults((BackendProbe("cuda", Failure("timeout", "start", "No answer in 20 s.")),))
    assert found(changed(libraries=small)) == []
    assert found(changed(libraries=small, results=hung)) == ["driver-hung"]
    assert found(down(803, libraries=small)) == found(down(803))


def test_a_software_driver_does_not_meet_a_requirement():
    lavapipe = BackendProbe("vulkan", devices=(DeviceProbe("vulkan:0", "llvmpipe", software=True),))
    (diagnosis,) = judge(changed(EMPTY, results=ProbeResults((lavapipe,))), ["vulkan"]).diagnoses
    assert (diagnosis.id, "llvmpipe runs on the CPU" in diagnosis.evidence) == ("no-gpu", True)


def test_a_broken_library_that_nothing_needs_is_still_mentioned():
    broken = ProbeResults((BackendProbe("vulkan", Failure("error", "load", "/x/libvulkan.so.1: file too short")),))
    report = judge(changed(EMPTY, results=broken))
    assert report.healthy
    assert [check.id for check in report.checks if "file too short" in check.detail] == ["runtime.start:vulkan"]


def test_independent_faults_are_all_reported():
    facts = down(variables={"CUDA_VISIBLE_DEVICES": ""}, vulkan=NOWHERE, compiler={"version": "16.1"})
    assert [each.id for each in judge(facts).diagnoses] == [
        "devices-hidden",
        "vulkan-override",
        "host-compiler-too-new",
    ]


def test_a_version_that_is_not_in_the_data_is_unknown():
    checks = judge(FAULTLESS["with an unknown toolkit"]).checks
    unknown = {check.id for check in checks if check.status == "skip" and "unknown" in check.detail}
    assert unknown == {"toolchain.driver", "toolchain.capability:9.0", "toolchain.compiler"}


def test_a_fix_is_for_the_case_in_hand():
    assert "gcc-14 and g++-14" in judge(failing("nvcc", compiler={"version": "15.1"})).diagnoses[0].fix
    assert "CUDA 11.8 or a newer" in judge(failing("nvcc", toolkits=toolkit("11.5"))).diagnoses[0].fix
    assert "-arch=sm_90" in judge(binary(code=(("sm_100",),))).diagnoses[0].fix


@pytest.mark.parametrize(
    ("target", "runs_on", "not_on"),
    [
        ("sm_86", "8.6 8.9", "8.0 8.7 9.0"),
        ("sm_87", "8.7", "8.6 8.9"),
        ("sm_70", "7.0 7.5", "7.2"),
        ("sm_72", "7.2", "7.5"),
        ("sm_100", "10.0 10.3", "9.0 10.1 11.0 12.0"),
        ("sm_101", "10.1 11.0", "10.3"),
        ("sm_120", "12.0 12.1", "11.0"),
        ("compute_80", "8.0 8.7 12.0", "7.5"),
        ("compute_87", "8.7 8.9", "8.6"),
        ("sm_100a", "10.0", "10.3"),
        ("compute_90a", "9.0", "10.0"),
        ("compute_100f", "10.0 10.3", "10.1 12.0"),
        ("gfx90a:xnack-", "gfx90a", "gfx908"),
        ("gfx9-generic", "gfx900 gfx906 gfx90c", "gfx908 gfx90a gfx942 gfx950"),
        ("gfx9-4-generic:xnack-", "gfx942 gfx950", "gfx906 gfx90a"),
        ("gfx12-generic", "gfx1200 gfx1201", "gfx1250"),
        ("gfx10-3-generic", "gfx1030 gfx1036", "gfx1010"),
        ("gfx11-generic", "gfx1100 gfx1151", "gfx1200"),
    ],
)
def test_which_code_runs_where(target, runs_on, not_on):
    assert [gpu for gpu in f"{runs_on} {not_on}".split() if knowledge.runs(target, gpu)] == runs_on.split()


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "names"),
    [
        ((8, 9), "13.2", "sm_89 sm_86 sm_80"),
        ((8, 7), "12.6", "sm_87"),
        ((8, 7), "13.2", "sm_87 sm_86 sm_80"),
        ((10, 1), "12.8", ""),
        ((10, 3), "13.0", "sm_103 sm_100"),
        ((11, 0), "13.0", "sm_110"),
        ((12, 1), "13.0", "sm_120"),
    ],
)
def test_plans_are_chosen_by_the_same_rule(capability, driver_cuda, names):
    assert [target.name for target in cuda_targets(*capability, knowledge.version(driver_cuda))] == names.split()


@pytest.mark.parametrize("name", ["cuda", "nvidia", "amd", "pytorch"])
def test_knowledge_has_a_date_and_sources(name):
    assert isinstance(knowledge.table(name)["as_of"], datetime.date)
    assert knowledge.table(name)["sources"]


def test_every_cause_that_a_rule_names_is_in_the_catalogue():
    source = "".join(file.read_text() for file in Path(rules.__file__).parent.glob("*.py"))
    named = set(re.findall(r'"([a-z]+(?:-[a-z]+)+)"', source))
    assert len(named) > 50
    assert named <= set(causes())
