"""The doctor against a real H200, in a container in a virtual machine.

In tests/fixtures/h200, healthy.json is what `--save` wrote there, and faults.json has what changed in it under
each induced fault. Its kernel's name and some folders were made ordinary. The raw answers below are from the same
machine, with made-up identifiers.
"""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.helpers import FIXTURES
from tests.helpers.fake_machines import DRIVER, Tree
from tests.helpers.small_models import command
from trivet.diagnosis.facts import Nvidia
from trivet.tools.doctor import saved
from trivet.tools.doctor.collectors import collect, nvml

HEALTHY = FIXTURES / "h200/healthy.json"
FAULTS = json.loads(HEALTHY.with_name("faults.json").read_text())
BANNER = "NVIDIA UNIX Open Kernel Module for x86_64  580.178.04  Release Build  (builder@farm)  "
FILES = {
    "/etc/os-release": 'PRETTY_NAME="Ubuntu 24.04.3 LTS"\nNAME="Ubuntu"\nVERSION_ID="24.04"',
    "/proc/self/limits": "Max locked memory unlimited unlimited bytes\nMax address space unlimited unlimited bytes",
    "/proc/modules": "nvidia_uvm 1896448 - - Live 0xffffffffc0839000 (O)\n"
    "nvidia 14495744 - - Live 0xffffffffc0400000 (O)",
    "/proc/cmdline": "console=ttyS0 quiet swiotlb=noforce pci=realloc=off driver_async_probe=mlx5_core",
    "/proc/driver/nvidia/version": f"NVRM version: {BANNER}\nGCC version:  gcc version 16.2.0 (GCC) ",
    "/proc/driver/nvidia/gpus/0000:00:06.0/information": "Model: \t\t NVIDIA H200\nIRQ:   \t\t 41\n"
    "GPU UUID: \t GPU-0b1c2d3e-1111-2222-3333-444455556666\nVideo BIOS: \t 96.00.a5.00.1a\nBus Type: \t PCIe",
    "/usr/share/vulkan/icd.d/nvidia_icd.json": '{\n    "file_format_version" : "1.0.1",\n    "ICD": {\n'
    '        "library_path": "libGLX_nvidia.so.0",\n        "api_version" : "1.4.312"\n    }\n}',
    "/usr/local/cuda-13.0/bin/nvcc.profile": "",
    "/usr/local/cuda-13.0/lib64/stubs/libcuda.so": DRIVER,
    **dict.fromkeys(["/.dockerenv", "/dev/nvidia-caps/nvidia-cap1"], ""),
    **{f"/dev/nvidia{end}": "" for end in ("0", "ctl", "-uvm", "-uvm-tools")},
}
LOG = f"""\
[    0.704473] nvidia: loading out-of-tree module taints kernel.
[    0.862284] nvidia-nvlink: Nvlink Core is being initialized, major device number 241
[    0.862298] NVRM: loading {BANNER}
[    1.950250] NVRM: gpuClearFbhubPoisonIntrForBug2924523_GA100: FBHUB Interrupt detected. Clearing it.
[    4.136674] NVRM: Persistence mode is deprecated and will be removed in a future release. Please use \
nvidia-persistenced instead.
"""
NVML = {
    "Name": "NVIDIA H200",
    "PciInfo": SimpleNamespace(domain=0, bus=0, device=6, pciDeviceId=0x233510DE),
    "MemoryInfo": SimpleNamespace(total=150754820096, used=0),
    "CudaComputeCapability": (9, 0),
    "VbiosVersion": "96.00.A5.00.1A",
    "MigMode": [0, 0],
    "EccMode": [1, 1],
    **dict(CurrPcieLinkGeneration=5, CurrPcieLinkWidth=16, MaxPcieLinkGeneration=5, MaxPcieLinkWidth=16),
    **dict(ComputeMode=0, CurrentClocksThrottleReasons=1, TotalEccErrors=0, RemappedRows=(0, 0, 0, 0)),
    **dict(EnforcedPowerLimit=700000, PowerManagementDefaultLimit=700000),
}


def judged(capsys, path):
    status, out, err = command(capsys, "doctor", "--from", path, "--json", "--require", "cuda,vulkan")
    assert err == ""  # Every field is known.
    return status, json.loads(out)


def patched(document, changes):
    if not (isinstance(document, dict) and isinstance(changes, dict)):
        return changes
    return document | {key: patched(document.get(key), change) for key, change in changes.items()}


def test_the_healthy_machine_has_no_fault(capsys):
    status, report = judged(capsys, HEALTHY)
    assert (status, report["diagnoses"]) == (0, [])
    others = {check["id"] for check in report["checks"] if check["status"] != "pass"}
    assert others == {"framework.build:onnxruntime", "framework.operation:onnxruntime"}  # Its package for the CPU


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("empty CUDA_VISIBLE_DEVICES", "devices-hidden"),
        ("out-of-range CUDA_VISIBLE_DEVICES", "devices-hidden"),
        ("stub libcuda", "stub-library"),
        ("only sm_100 code", "no-code-for-gpu"),
        ("VK_DRIVER_FILES nowhere", "vulkan-override"),
    ],
)
def test_an_induced_fault_is_named_once(capsys, tmp_path, fault, cause):
    (tmp_path / "facts").write_text(json.dumps(patched(json.loads(HEALTHY.read_text()), {"facts": FAULTS[fault]})))
    status, report = judged(capsys, tmp_path / "facts")
    assert (status, [diagnosis["id"] for diagnosis in report["diagnoses"]]) == (1, [cause])
    assert [check["status"] for check in report["checks"]].count("fail") == 1


def test_the_collectors_reproduce_the_saved_facts_from_raw_files(tmp_path, monkeypatch):
    tree = Tree(tmp_path / "root").write(FILES)
    tree.pci("0000:00:00.0", 0x8086, 0x0D57, 0x060000)
    tree.pci("0000:00:01.0", 0x1AF4, 0x1042, 0x018000, "virtio-pci")
    tree.pci("0000:00:06.0", 0x10DE, 0x2335, 0x030200, "nvidia", link=(32, 16, 32, 16), config=bytes(64))
    for name in ("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libGLX_nvidia.so.0"):
        tree.library("/usr/local/nvidia/lib64", name, "580.178.04")
    tree.library("/usr/local/cuda-13.0/compat", "libcuda.so.1", "580.95.05")  # Like the stub, it is on no path.
    tree.link("/usr/local/nvidia/lib", "/usr/local/nvidia/lib64")
    tree.link("/etc/alternatives/cuda", "/usr/local/cuda-13.0")
    tree.link("/usr/local/cuda", "/etc/alternatives/cuda")
    tree.program("/usr/local/cuda-13.0/bin/nvcc", {"--version": "Cuda compilation tools, release 13.0, V13.0.88"})
    tree.program("/usr/bin/gcc", {"--version": "gcc (Ubuntu 13.3.0-6ubuntu2~24.04.1) 13.3.0"})
    tree.program("/usr/bin/dmesg", {"": LOG})
    monkeypatch.setattr(nvml, "ask", lambda name, *_: NVML.get(name.removeprefix("DeviceGet")))
    monkeypatch.setattr(nvml, "collect", lambda _: (Nvidia(cuda_version="13.0", nvml=True), [nvml.describe(0, None)]))

    real = saved.load(HEALTHY)
    machine = tree.machine(kernel="6.18.44", PATH="/usr/local/cuda/bin:/usr/bin", **real.variables)
    saved.save(collect(machine), tmp_path / "facts", machine)
    facts = saved.load(tmp_path / "facts")

    for part in ("system", "nvidia", "compiler", "variables"):
        assert getattr(facts, part) == getattr(real, part)
    unread = dict.fromkeys(["utilization", "temperature", "slowdown_temperature", "power"])
    assert facts.gpus == (replace(real.gpus[0], health=replace(real.gpus[0].health, **unread)),)
    assert replace(facts.kernel, log=None) == replace(real.kernel, log=None)
    assert [line[15:] for line in facts.kernel.log] == [line[15:] for line in real.kernel.log]  # After the time
    assert [node.path for node in facts.nodes] == [node.path for node in real.nodes]
    assert (facts.libraries, facts.vulkan.icds) == (real.libraries[:3], real.vulkan.icds)
    assert facts.toolkits == (replace(real.toolkits[0], targets=None, max_gcc=None, max_clang=None),)
