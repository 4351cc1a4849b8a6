"""`trivet kernel port`: the translation, what it lists, its builds, and its checks at both widths."""

import subprocess
from pathlib import Path

import pytest

from benchmarks.tools.sanitizer import EXAMPLES
from tests.helpers import native
from tests.helpers.kernel_cases import DIALECTS, STYLES, by_kind, sizes
from trivet.compiler.codegen.programs import find_zig
from trivet.tools.kernelcheck import hazards, hipify
from trivet.tools.kernelcheck.source import File, Source


@pytest.mark.parametrize(
    ("cuda", "hip"),
    [
        ('cudaFree(p); // cudaFree\nputs("cudaFree");', 'hipFree(p); // cudaFree\nputs("cudaFree");'),
        (
            '/* #include <cuda.h> */ R"x(" cudaFree)x" my_cudaFree',
            '/* #include <cuda.h> */ R"x(" cudaFree)x" my_cudaFree',
        ),
        ('#include "cuda_fp16.h" // half', "#include <hip/hip_fp16.h> // half"),
        ("__shfl_sync(f(a, b), __any_sync(m, v),\n 0)", "__shfl(__any(v),\n 0)"),
        ("cudaDeviceProp p; cudaMallocHost(&x, 4);", "hipDeviceProp_t p; hipHostMalloc(&x, 4);"),
    ],
)
def test_only_code_is_translated(cuda, hip):
    assert hipify.translate(cuda) == hip


def test_each_translated_name_is_in_amds_headers():
    folder = native.header("hip/hip_runtime_api.h") / "hip"
    known = "".join(path.read_text(errors="replace") for path in folder.rglob("*.h"))
    names = [name for name in hipify.RENAMED.values() if not name.startswith("__builtin")]
    assert [name for name in names if name not in known] == []
    assert all((folder.parent / header).exists() for header in hipify.HEADERS.values())


def test_what_does_not_carry_over_is_listed_by_line(tmp_path):
    lines = {
        "#include <cublas_v2.h>": "library",
        "#define WARP_SIZE 32": "warp-size",
        "#define TILE 32  // asm, wmma, warp of 32": None,
        "int lane = threadIdx.x & 31;": "warp-size",
        "v = __shfl_xor_sync(0xffffffff, v, step);": "lane-mask",
        "unsigned votes = __ballot_sync(FULL, v);": "lane-mask",
        'asm volatile("exit;");': "inline-ptx",
        "wmma::fill_fragment(c, 0);": "wmma",
        "cublasSgemm(handle);": "library",
        "cudaCreateTextureObject(&t);": "untranslated",
        "#if __CUDA_ARCH__ < 600": "architecture",
        'int cube = puts("cublasSgemm warp 32"), colour = 0xffffffff;': None,
        "#define cudaCheck(call) call": None,
    }
    found = hazards.find([File(tmp_path, "\n".join(lines))])
    assert [(each.line.number, each.kind) for each in found] == [x for x in enumerate(lines.values(), 1) if x[1]]
    for name in "vector_add", "matmul", "reduce", "transpose", "histogram":
        assert hazards.find(Source(EXAMPLES / f"{name}.cu").files) == []


def test_a_reduction_that_needs_32_lanes_is_caught(cli):
    files = EXAMPLES / "warp_sum.cu", EXAMPLES / "warp_sum.py"
    status, port = cli.report("port", *files, "-o", cli.folder / "out.hip", "--target", "gfx90a", *sizes(32, 33))
    narrow, wide = port["runs"]
    assert (status, narrow["verdict"], by_kind(wide["findings"])["wrong-value"]["size"]) == (1, "passed", 33)
    assert by_kind(port["findings"])["warp-size"]["line"]["number"] == 5
    assert [(build["target"], build["errors"], build["nbytes"] > 0) for build in port["builds"]] == [
        ("gfx90a", [], True)
    ]


def test_a_portable_kernel_passes_at_both_widths(cli):
    status, port = cli.report("port", DIALECTS, STYLES, "-o", cli.folder / "out.hip")
    assert (status, [run["verdict"] for run in port["runs"]]) == (0, ["passed"] * 2), port
    assert {"signals", "demo::styles<float, 64>"} < {*port["builds"][0]["kernels"]}


def test_host_code_and_headers_suit_amds_own_api(cli):
    output, zig = cli.folder / "out.hip", Path(find_zig())
    assert cli.run("port", EXAMPLES / "vector_add.cu", None, "-o", output, "--target", "gfx942").status == 0
    (cli.folder / "hip").mkdir()  # The rest of this header needs ROCm's device libraries.
    (cli.folder / "hip/hip_runtime.h").write_text(
        "#include <hip/hip_runtime_api.h>\nextern __device__ const dim3 threadIdx, blockIdx, blockDim;"
    )
    folders = [
        f"-I{folder}" for folder in (cli.folder, native.header("hip/hip_runtime_api.h"), zig.parent / "lib/include")
    ]
    options = ["-x", "hip", "--offload-host-only", "-nogpuinc", "-nogpulib", "-D__HIP_PLATFORM_AMD__", "-fsyntax-only"]
    done = subprocess.run([zig, "clang", *options, *folders, output], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_ptx_fails_the_build(cli):
    source = '__global__ void k(int *x) {\n asm("mov.u32 %0, %%laneid;" : "=r"(*x));\n}'
    status, port = cli.report("port", source, None, "--target", "gfx942")
    assert (status, [*by_kind(port["findings"])]) == (1, ["inline-ptx"])
    assert "k.cu:2" in port["builds"][0]["errors"][0]


def test_the_input_is_never_overwritten(cli):
    (cli.folder / "k.hip").symlink_to("k.cu")
    outcome = cli.run("port", "cudaError_t e;", None)
    assert (outcome.status, (cli.folder / "k.cu").read_text()) == (2, "cudaError_t e;")
