"""Faults of a compiler that the interpreter cannot show, and that a GPU shows only now and then."""

import re
import subprocess

import pytest

from tests.covering import space_of


def disassembled(cubin):
    """Its labels, and its instructions with no predicates but those of branches."""
    from triton import knobs

    listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    lines = re.findall(r"^(\.L\w+):|\*/\s+(?:@\S+ (?!BRA))?(.*?) ?;", listing, re.MULTILINE)
    return ["".join(parts) for parts in lines]


def overwrites_of_operands(code):
    """Instructions that write to the registers of a wgmma's first operand, before any wait has covered that wgmma."""
    for start, line in enumerate(code):
        if not (product := re.match(r".GMMA\S+ R\d+, R(\d+),", line)):
            continue
        operand, paths, seen = {f"R{int(product[1]) + i}" for i in range(4)}, [(start, 0)], set()
        while paths:
            at, commits = path = paths.pop()
            if path in seen or at == len(code) or code[at] == "EXIT":
                continue
            seen.add(path)
            if (wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", code[at])) and commits > int(wait[1], 16):
                continue
            if (written := re.match(r"\S+ (R\d+),", code[at])) and written[1] in operand:
                yield code[at]
            if branch := re.search(r"BRA.*\((\.L\w+)\)", code[at]):
                paths.append((code.index(branch[1]), commits))
            if not code[at].startswith("BRA `"):
                paths.append((at + 1, min(commits + code[at].endswith("gsb0"), 8)))


@pytest.mark.parametrize("op", ["layer_expand", "layer_absorb", "fp8_block_gemm", "mla_decode", "mla_prefill"])
def test_no_running_product_has_its_operand_overwritten(builder, op):
    """Triton 3.6 lets that happen where a loop works out the first operand of a product: see its issue 9433."""
    space = space_of(op)
    builds = [builder.build(space, one, form, 90) for form in space.op.forms for one in space.fallbacks_for(form, 90)]
    for cubin in (cubin for build in builds for cubin in build.result().folder.glob("*.cubin")):
        assert not [*overwrites_of_operands(disassembled(cubin))], cubin
