"""`trivet monitor`, on a mock of NVML and on a folder that stands in for an AMD machine."""

import json
import os

import pytest

from tests.helpers import fake_machines, mocks
from tests.helpers.small_models import command, python
from trivet.diagnosis.facts import Nvidia

KFD = "/sys/class/kfd/kfd"


@pytest.fixture
def use(monkeypatch):
    absent = Nvidia(nvml=False, nvml_error="NVML Shared Library Not Found")
    monkeypatch.setattr("trivet.tools.doctor.collectors.nvml.collect", lambda machine: (absent, None))
    return lambda tree: monkeypatch.setattr("trivet.tools.doctor.machine.Machine", tree.machine)


@pytest.fixture
def radeon(tmp_path, use):
    """Process 70 computes. Process 80 draws, through two descriptors of one client, and on another card too."""
    tree = fake_machines.radeon(tmp_path)
    tree.write({"hwmon/hwmon3/freq1_input": 2_424_000_000}, "/sys/bus/pci/devices/0000:03:00.0")
    tree.write({"topology/nodes/1/gpu_id": 4321, "proc/70/vram_4321": 3 << 30, "proc/70/vram_9": 1}, KFD)
    tree.write({"70/comm": "python3", "80/comm": "[red]\x1b[2Jgame"}, "/proc")
    for number, (client, bus) in enumerate([(5, "03"), (5, "03"), (6, "04")]):
        tree.link(f"/proc/80/fd/{number}", "/dev/dri/renderD128")
        info = f"drm-client-id:\t{client}\ndrm-pdev:\t0000:{bus}:00.0\ndrm-memory-vram:\t2048 KiB"
        tree.write({f"/proc/80/fdinfo/{number}": info})
    use(tree)


def test_an_amd_card_as_json_lines(radeon, capsys):
    status, out, _ = command(capsys, "monitor", "--json", "--count", 2, "--interval", 0.01)
    first, second = map(json.loads, out.splitlines())
    assert (status, first["gpus"]) == (0, second["gpus"])
    assert first["gpus"] == [
        dict(index=0, name="Navi 22 [Radeon RX 6700 XT]", pci_address="0000:03:00.0", utilization=3)
        | dict(memory_used_bytes=1 << 20, memory_bytes=12 << 30, watts=9, limit_watts=186, celsius=41)
        | dict(clock_mhz=2424, throttled=None)
        | dict(
            processes=[
                dict(pid=70, name="python3", memory_bytes=3 << 30),
                dict(pid=80, name="[red]\x1b[2Jgame", memory_bytes=2 << 20),
            ]
        )
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_the_table_keeps_names_as_text(radeon, capsys, monkeypatch, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    status, out, _ = command(capsys, "monitor", "--count", 1)
    assert status == 0
    for words in "3%", "1.0 MiB / 12.0 GiB", "9 / 186 W", "41 C", "2424 MHz", r"[red]\x1b[2Jgame":
        assert words in out


def test_nvidia_cards(tmp_path):
    mocks.build("mock_nvml.c", tmp_path / "libnvidia-ml.so.1")
    done = python(
        "-m", "trivet", "monitor", "--json", "--count", 1, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    first, second = json.loads(done.out)["gpus"][:2]
    assert (first["watts"], first["celsius"], first["clock_mhz"], first["memory_bytes"]) == (21.5, 45, 1695, 24 << 30)
    assert [(process["memory_bytes"], bool(process["name"])) for process in first["processes"]] == [(5 << 20, True)]
    assert (second["pci_address"], second["processes"]) == ("0000:02:00.0", [])


def test_an_nvml_that_crashes_is_reported(tmp_path, monkeypatch, capsys):
    mocks.build("mock_nvml.c", tmp_path / "libnvidia-ml.so.1")
    machine = fake_machines.ubuntu(tmp_path / "root").machine(LD_LIBRARY_PATH=str(tmp_path), MOCK_NVML="crash")
    monkeypatch.setattr("trivet.tools.doctor.machine.Machine", lambda: machine)
    status, _, err = command(capsys, "monitor", "--count", 1)
    assert (status, "NVML did not start: It crashed" in err) == (3, True)


def test_without_a_gpu_it_says_so(tmp_path, use, capsys):
    use(fake_machines.ubuntu(tmp_path))
    status, out, err = command(capsys, "monitor")
    assert (status, out) == (3, "")
    assert "There is no GPU to monitor" in err


@pytest.mark.parametrize("option", ["--interval=0", "--interval=nan", "--count=0"])
def test_a_senseless_option_is_refused(capsys, option):
    assert command(capsys, "monitor", option).status == 2
