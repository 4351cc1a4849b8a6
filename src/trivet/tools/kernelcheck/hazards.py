"""What in a CUDA source does not carry over to AMD's GPUs, line by line."""

import itertools
import re
from collections.abc import Iterator, Sequence

from trivet.tools.kernelcheck import hipify
from trivet.tools.kernelcheck.instrument import ASM
from trivet.tools.kernelcheck.report import Finding, Line
from trivet.tools.kernelcheck.source import File, included
from trivet.tools.kernelcheck.tokens import Token, tokenize, words

LANE_KINDS = ("warp-size", "lane-mask")
"""These kinds may be harmless, which a check at 64 lanes can show."""

_LIBRARIES = {
    "cublas": "hipBLAS",
    "cudnn": "MIOpen",
    "cufft": "hipFFT",
    "curand": "hipRAND",
    "cusparse": "hipSPARSE",
    "cusolver": "hipSOLVER",
    "nccl": "RCCL",
    "nvtx": "ROCTX",
    "nvrtc": "hipRTC",
    "cutlass": "Composable Kernel",
    "thrust": "rocThrust",
    "cub": "hipCUB",
}
_LIBRARY = re.compile(rf"({'|'.join(_LIBRARIES)})($|[A-Z_./\d])")
_NO_COUNTERPART = re.compile(r"cu(da)?[A-Z]\w+|CU(device|context|module|function|result|stream)\w*|CUDA(RT)?_VERSION")
_NO_INTRINSIC = re.compile(r"__(match|reduce)_\w+_sync|__nanosleep|__dp[24]a\w*|__pipeline_\w+|__st(cg|cs|wb|wt)")
_NO_HEADER = re.compile(r"cuda[_/].*|cooperative_groups/.*")
_WARP_CODE = re.compile(r"__(shfl|ballot|any|all|syncwarp|activemask|match|reduce)|warpSize|volatile")
_INTEGER = r"[uUlL]*\b"
_WARP_SIZED = rf"\b(32|31|0x1[fF]|0x20){_INTEGER}|(>>|> >|<<) 5{_INTEGER}"
_LANE_ARITHMETIC = re.compile(
    rf"[%/] 32{_INTEGER}|& (31|0x1[fF]){_INTEGER}|> > 5{_INTEGER}|\b(tid|threadIdx \. x) (<|<=|>=|>) 32{_INTEGER}"
    rf"|\bfor \( [\w ]+= 16{_INTEGER}|\b__shfl\w* \(.*, (16|31){_INTEGER} \)"
)
_MASKED_CALL = re.compile(rf"({hipify.MASKED.pattern}) \( (?P<mask>[^,)]+)")
_FULL_MASK = re.compile(rf"\b0[xX][fF]{{8}}{_INTEGER}")
_NARROW_MASK = re.compile(
    r"\b(unsigned|int|uint32_t|uint) \w+ = __(ballot|activemask)|__(popc|ffs|clz|brev) \(|\b1[uU]? << \w*(?i:lane)"
)


def find(files: Sequence[File]) -> list[Finding]:
    """Find the porting hazards, at most one of each kind on a line."""
    tokenized = [tokenize(file.text) for file in files]
    everything = [token for tokens in tokenized for token in tokens]
    uses_warps = any(_WARP_CODE.match(token.text) for token in everything)
    # A name that the file itself defines, such as a macro cudaCheck, is no part of CUDA.
    own = {
        b.text
        for a, b in itertools.pairwise(everything)
        if re.fullmatch("define|void|bool|int|float|double|auto|cudaError_t|\\*", a.text)
    }
    found: dict[tuple[str, int, str], Finding] = {}
    for file, tokens in zip(files, tokenized, strict=True):
        texts = file.text.split("\n")
        in_lines = {number: words(list(group)) for number, group in itertools.groupby(tokens, lambda token: token.line)}
        of_tokens = [
            (token.line, *each)
            for index, token in enumerate(tokens[:-1])
            if token.text not in own
            for each in _of_token(tokens, index)
        ]
        codes = {number: re.sub(r'"(\\.|[^"\\])*"', '""', code) for number, code in in_lines.items()}
        of_lines = [(number, *each) for number, code in codes.items() for each in _of_line(code, uses_warps)]
        for number, kind, message in sorted([*of_tokens, *of_lines], key=lambda each: each[0]):
            line = Line(str(file.path), number, texts[number - 1].strip())
            found.setdefault((line.file, number, kind), Finding(kind, message, line))
    return list(found.values())


def _of_token(tokens: Sequence[Token], index: int) -> Iterator[tuple[str, str]]:
    token, following = tokens[index], tokens[index + 1].text
    header = included(token)
    name = header or (token.text if token.kind == "name" else "")
    library = _LIBRARY.match(name)
    if name in ASM and not re.match(r'\w+ (\w+ )?\( "" [:)]', words(tokens[index : index + 5])):
        yield "inline-ptx", "PTX is NVIDIA's alone. Rewrite it in C++, or with AMD's builtins"
    elif name in ("wmma", "nvcuda", "mma.h"):
        yield "wmma", "HIP has no WMMA. rocWMMA is close, but its shapes and layouts differ"
    elif library and (header or library[2] or following == "::") and (library[1] != "cub" or library[2] in ("", "/")):
        yield "library", f"{name} is a library's, and is not translated. AMD's counterpart is {_LIBRARIES[library[1]]}"
    elif name == "__CUDA_ARCH__":
        yield "architecture", "HIP leaves __CUDA_ARCH__ undefined, so a test of it sees 0"
    elif header and _NO_HEADER.fullmatch(header) and header not in hipify.HEADERS:
        yield "untranslated", f"{header} has no translation"
    elif (_NO_COUNTERPART.fullmatch(name) or _NO_INTRINSIC.fullmatch(name)) and not hipify.hip_name(name):
        yield "untranslated", f"{name} has no translation"


def _of_line(code: str, uses_warps: bool) -> Iterator[tuple[str, str]]:
    named = re.search(r"(?i)warp|lane", code.replace("__syncwarp", "")) and re.search(_WARP_SIZED, code)
    if named or (uses_warps and _LANE_ARITHMETIC.search(code)):
        yield "warp-size", "a warp of 32 is taken for granted, and AMD's CDNA has 64 lanes. Use warpSize"
    if _FULL_MASK.search(code) and re.search(r"_sync|__syncwarp|__ballot|(?i:mask)", code) and uses_warps:
        yield "lane-mask", "this mask names 32 lanes. In HIP, every active lane of the 32 or 64 takes part"
    elif uses_warps and _NARROW_MASK.search(code):
        yield "lane-mask", "32 bits can't hold a mask of 64 lanes. Use unsigned long long, __popcll and __ffsll"
    elif (call := _MASKED_CALL.search(code)) and "full" not in call["mask"].lower():
        yield "lane-mask", "the mask is dropped. In HIP, every active lane of the 32 or 64 takes part"
