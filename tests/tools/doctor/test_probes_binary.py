"""`--binary`: the search against the real loader's, and GPU code as nvcc and Clang lay it out."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from trivet.compiler.codegen.cc import compiler_command
from trivet.errors import InputError
from trivet.tools.doctor.machine import Machine
from trivet.tools.doctor.probes.binary import inspect

SPECIFIC, FAMILY, ZSTD = 1 << 20, 1 << 21, 1 << 15


def entry(kind, number, flags=0, payload=b".text.kernel\0\0\0\0", version=(1, 8), unpacked=0):
    """As nvcc 13.0 writes it, where cuobjdump agreed on the meanings."""
    sizes = 80, len(payload), len(payload) if unpacked else 0, 0
    header = struct.pack(
        "<HHIQIIHHIIIQQQ", kind, 0x101, *sizes, *version[::-1], number, 0, 0, flags | 0x11, 0, unpacked
    )
    return header.ljust(80, b"\0") + payload


def cubin(number, flags=0, **details):
    return entry(2, number, flags, **details)


def ptx(number, flags=0, version=(9, 0)):
    return entry(1, number, flags | ZSTD, bytes(8), version, unpacked=300)


def fat(*entries):
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, entries))) + b"".join(entries)


def bundle(*names):
    listed = b"".join(struct.pack("<QQQ", 0, 0, len(name)) + name for name in names)
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + listed


def link(path, *options, **sections):
    """A library that calls itself by its file's name, or by the first option."""
    path.parent.mkdir(parents=True, exist_ok=True)
    source = "".join(
        f'.section {name}, "a"\n.byte {",".join(map(str, content))}\n' for name, content in sections.items()
    )
    command = [*compiler_command(), "-shared", "-nostdlib", "-x", "assembler", "-", "-x", "none", "-o", path]
    subprocess.run([*command, "-Wl,--no-as-needed,-z,noexecstack", *options], input=source, text=True, check=True)
    return path


def inspected(path, **variables):
    return inspect(str(path), Machine(environment=variables))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Each folder has its own CUDA runtime. The helper needs it too, and has no search path of its own."""
    root = tmp_path_factory.mktemp("a b")
    runtime = link(root / "own/libcudart.so.12.4.127", "-Wl,-soname,libcudart.so.12")
    for folder, release in dict(own="12.4.127", other="12.8.57").items():
        (root / folder).mkdir(exist_ok=True)
        if folder != "own":
            shutil.copy(runtime, root / folder / f"libcudart.so.{release}")
        (root / folder / "libcudart.so.12").symlink_to(f"libcudart.so.{release}")
    helper = link(root / "own/libhelper.so", "-Wl,-soname,libhelper.so", runtime, **{".nv_fatbin": fat(cubin(80))})
    for name, tags in dict(rpath="--disable-new-dtags", runpath="--enable-new-dtags").items():
        link(root / f"bin/{name}.so", f"-Wl,{tags},-rpath,${{ORIGIN}}/../own", helper)
    return root


@pytest.mark.parametrize("name", ["rpath", "runpath"])
@pytest.mark.parametrize("folders", ["", "{}/absent:{}/other", "{}/own"])
def test_the_search_agrees_with_the_loader(tree, name, folders):
    path, folders = tree / f"bin/{name}.so", folders.replace("{}", str(tree))
    listed = subprocess.check_output(["ldd", path], env=os.environ | {"LD_LIBRARY_PATH": folders}, text=True)
    theirs = re.search(r"libcudart.so.12 => (not found|.*(?= \())", listed)[1]
    ours = inspected(path, LD_LIBRARY_PATH=folders).libraries[0]
    assert (ours.name, ours.needed_by) == ("libcudart.so.12", "libhelper.so")
    assert ours.path == (None if theirs == "not found" else os.path.realpath(theirs))
    assert ours.toolkit == ("12" if not ours.path else "12.8" if "other" in Path(ours.path).parts else "12.4")


def test_two_toolkits_a_stub_and_a_librarys_code(tree, tmp_path):
    link(tmp_path / "stubs/libcuda.so.1")
    blas = link(tmp_path / "libcublas.so.11", "-Wl,-soname,libcublas.so.11", **{".nv_fatbin": fat(cubin(35))})
    program = link(tmp_path / "mixed.so", blas, tree / "own/libhelper.so")
    found = inspected(program, LD_LIBRARY_PATH=f"{tmp_path}:{tmp_path}/stubs:{tree}/own")
    assert [(each.name, each.toolkit, each.stub) for each in found.libraries] == [
        ("libcublas.so.11", "11", False),
        ("libcudart.so.12", "12.4", False),
        ("libcuda.so.1", None, True),
    ]
    assert [(Path(code.path).name, code.target_sets) for code in found.code] == [("libhelper.so", (("sm_80",),))]


def test_a_library_for_another_processor_is_passed_over(tree, tmp_path):
    foreign = bytearray((tree / "own/libcudart.so.12").read_bytes())
    foreign[18:20] = struct.pack("<H", 21)
    (tmp_path / "libcudart.so.12").write_bytes(foreign)
    found = inspected(tree / "own/libhelper.so", LD_LIBRARY_PATH=f"{tmp_path}:{tree}/other")
    assert found.libraries[0].toolkit == "12.8"


@pytest.mark.parametrize(
    ("content", "sets", "toolkit"),
    [
        (
            fat(cubin(90, SPECIFIC), cubin(100, FAMILY | ZSTD, unpacked=5000), ptx(120, version=(8, 7))),
            ["sm_90a sm_100f compute_120"],
            "12.8",
        ),
        (fat(cubin(75, payload=bytes(8))) + fat(cubin(75), ptx(75)), ["sm_75 compute_75"], "13.0"),
        (fat(cubin(75, ZSTD, unpacked=1500)) + fat(ptx(75)), ["compute_75"], "13.0"),
        (fat(cubin(80)) + b"gap" + fat(cubin(90)) + fat(cubin(80)), ["sm_80", "sm_90"], None),
        (fat(cubin(80))[:16] + bytes(3) + fat(cubin(90)), ["sm_90"], None),
        (
            bundle(b"host-x86_64-unknown-linux--", b"hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-", b"hip-amdhsa--gfx1100"),
            ["gfx90a gfx1100"],
            None,
        ),
    ],
    ids=["suffixes", "linker's stub", "compressed stub", "several", "false start", "hip"],
)
def test_targets(tmp_path, content, sets, toolkit):
    (tmp_path / "kernels.a").write_bytes(b"!<arch>\n" + content)
    (code,) = inspected(tmp_path / "kernels.a").code
    assert (list(map(" ".join, code.target_sets)), code.ptx_toolkit) == (sets, toolkit)


def test_relocatable_ptx_covers_newer_cards(tmp_path):
    sections = {".nv_fatbin": fat(cubin(80)), "__nv_relfatbin": fat(cubin(80), ptx(80))}
    assert inspected(link(tmp_path / "linked.so", **sections)).code[0].target_sets == (("sm_80", "compute_80"),)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "no ELF"), (b"#!/bin/sh", "a script"), (b"\x7fELF\2\1", "damaged"), (None, "not a file")],
)
def test_a_file_that_is_not_a_program_is_refused(tmp_path, content, words):
    os.mkfifo(tmp_path / "x") if content is None else (tmp_path / "x").write_bytes(content)
    with pytest.raises(InputError, match=words):
        inspected(tmp_path / "x")


def test_damage_is_read_or_refused(tree, tmp_path, monkeypatch):
    monkeypatch.setattr("trivet.tools.doctor.collectors.libraries.search", lambda machine, wanted: ())
    whole, rng, read = np.fromfile(tree / "own/libhelper.so", np.uint8), np.random.default_rng(0), 0
    for _ in range(50):
        damaged = whole.copy()
        damaged[rng.choice(np.flatnonzero(whole), 4)] = rng.integers(0, 256, 4)
        damaged.tofile(tmp_path / "x")
        try:
            read += bool(inspected(tmp_path / "x").path)
        except InputError:
            continue
    assert 0 < read < 50
