import re
import threading

import pytest

from autotune.codegen.builder import Builder
from autotune.codegen.recipe import CompileError
from autotune.files import DRAFT, digest
from autotune.ops import operation
from autotune.spaces.space import load_space
from tests.samples import OP, TEMPLATE, contents, shape, write_space


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))


def build(builder, space, tile=8, at=None):
    return builder.build(space, space.candidate("tiny", {"tile": tile}), at or shape(8), 90)


def test_a_cubin_serves_other_shapes_and_later_runs_until_it_is_damaged(tmp_path):
    space = load_space(OP, [write_space(tmp_path)])
    with Builder() as builder:
        kernel = build(builder, space).result()
    whole, cubin = contents(kernel.folder), kernel.folder / "fill.cubin"
    written = cubin.stat().st_mtime_ns
    with Builder() as builder:
        assert build(builder, space, at=shape(99, 64, 64)).result() == kernel
    assert cubin.stat().st_mtime_ns == written

    cubin.write_bytes(whole["fill.cubin"][:100])
    with Builder() as builder:
        assert build(builder, space).result() == kernel
    assert contents(kernel.folder) == whole


def test_a_renamed_or_edited_file_is_built_again_and_a_killed_builders_draft_goes(tmp_path):
    space = load_space(OP, [write_space(tmp_path)])
    with Builder() as builder:
        kernel = build(builder, space).result()
    folder, whole = kernel.folder, contents(kernel.folder)

    for damage in (lambda: (folder / "fill.cubin").rename(folder / "old.cubin"), (folder / "source.cu").unlink):
        damage()
        (folder / f"{DRAFT}killed").mkdir()
        with Builder() as builder:
            assert build(builder, space).result() == kernel
        assert {name: contents(folder)[name] for name in whole} == whole
        assert not list(folder.glob(f"{DRAFT}*"))
    assert sorted(kernel.files) == ["fill.cubin", "plan.py", "source.cu"]


def test_a_kernel_that_another_builder_finishes_first_is_not_compiled_again(tmp_path):
    space, may_start = load_space(OP, [write_space(tmp_path)]), threading.Event()
    with Builder(builders=10**6) as slow, Builder() as fast:
        slow._threads.submit(may_start.wait, 60)  # on its only thread
        waiting, kernel = build(slow, space), build(fast, space).result()
        written = (kernel.folder / "fill.cubin").stat().st_mtime_ns
        may_start.set()
        assert waiting.result() == kernel
    assert (kernel.folder / "fill.cubin").stat().st_mtime_ns == written


@pytest.mark.parametrize("damaged", [False, True])
def test_configs_that_differ_only_in_their_launch_share_one_compile(tmp_path, damaged):
    space = load_space(OP, [write_space(tmp_path, TEMPLATE.replace("{{ tile }}", "2"))])
    with Builder() as builder:
        first = build(builder, space, 8).result()
        facts = first.folder / "kernel.json"
        if damaged:
            (first.folder / "fill.cubin").write_bytes(b"junk")
        else:  # only a copy of these bytes can have the mark
            facts.write_text(facts.read_text().replace(digest(contents(first.folder)["fill.cubin"]), digest(b"mark")))
            (first.folder / "fill.cubin").write_bytes(b"mark")
        second = build(builder, space, 16).result()
    assert (second.folder / "fill.cubin").read_bytes()[:4] == (b"\x7fELF" if damaged else b"mark")
    assert (second.registers, second.spills) == (first.registers, first.spills)
    assert (second.folder / "plan.py").read_text() != (first.folder / "plan.py").read_text()


def test_a_candidate_that_does_not_compile_fails_alone(tmp_path):
    space = load_space(OP, [write_space(tmp_path, TEMPLATE + 'static_assert({{ tile }} > 8, "too narrow");')])
    with Builder() as builder:
        with pytest.raises(CompileError, match="too narrow"):
            build(builder, space, 8).result()
        assert (build(builder, space, 16).result().folder / "fill.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("arch", "specific", "is_met"), [(80, True, False), (90, False, True), (100, False, False), (100, True, True)]
)
def test_the_a_target_is_hoppers_and_that_of_later_cards_on_request(tmp_path, arch, specific, is_met):
    template = TEMPLATE + "#ifndef __CUDA_ARCH_SPECIFIC__\n#error a plain target\n#endif\n"
    space = load_space(OP, [write_space(tmp_path, template, arch_specific=specific)])
    with Builder() as builder:
        error = builder.compile_error(space, space.candidate("tiny", {"tile": 8}), shape(8), arch)
    assert error is None if is_met else "a plain target" in str(error)


def build_fallback(op, arch):
    space = load_space(operation(op))
    fallback = next(one for one in space.fallbacks if space.variants[one.variant].backend == "triton")
    with Builder() as builder:
        return builder.build(space, fallback, space.op.forms[0], arch).result()


def test_no_setting_of_the_users_shell_shapes_a_cubin(tmp_path, monkeypatch):
    usual = build_fallback("append_mla", 90)
    settings = {"DISABLE_PTXAS_OPT": "1", "PTXAS_OPTIONS": "-O1", "DISABLE_LLVM_OPT": "1", "USE_IR_LOC": "ttir"}
    for name, value in (settings | {"TRITON_DEBUG": "1", "TILEFIT_CACHE": str(tmp_path / "other")}).items():
        monkeypatch.setenv(name, value)
    debugging = build_fallback("append_mla", 90)
    assert debugging.folder != usual.folder and debugging.fingerprint == usual.fingerprint


TRITON_PRODUCT = """import triton
import triton.language as tl

triton.knobs.language.default_fp_fusion = False  # as it is from Triton 3.10 on


@triton.jit
def product(out):
    at = out + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at + 4096)))


@triton.jit
def square(out):
    x = tl.load(out).to(tl.float32)
    tl.store(out, x * x + 1)
"""


def triton_space(folder, source, *entries):
    launches = [{"entry": entry, "grid": [1], "args": ["out"], "chained": True} for entry in entries]
    file = write_space(folder, launches=launches)
    (folder / "tiny.py.j2").write_text(source)
    file.write_text(file.read_text().replace("tiny.cu.j2", "tiny.py.j2"))
    return load_space(OP, [file])


def test_multiplications_and_additions_are_fused_whatever_tritons_default_is(tmp_path):
    sources = {"fused": TRITON_PRODUCT.replace("= False", "= True"), "apart": TRITON_PRODUCT}
    with Builder() as builder:
        fused, apart = (build(builder, triton_space(tmp_path / name, sources[name], "square")) for name in sources)
        assert fused.result().fingerprint == apart.result().fingerprint


@pytest.mark.parametrize(("arch", "chained"), [(90, ["True", "True"]), (100, ["False", "True"])])
def test_a_triton_kernel_that_holds_tensor_memory_never_overlaps_the_one_before(tmp_path, arch, chained):
    space = triton_space(tmp_path, TRITON_PRODUCT, "product", "square")
    with Builder() as builder:
        kernel = builder.build(space, space.candidate("tiny", {"tile": 8}), shape(8), arch).result()
    assert re.findall(r"chained=(\w+)", (kernel.folder / "plan.py").read_text()) == chained
