import threading

import pytest

from autotune.codegen.builder import Builder
from autotune.codegen.kernel import _fingerprint
from autotune.codegen.recipe import CompileError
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
            (first.folder / "fill.cubin").write_bytes(b"mark")
            facts.write_text(facts.read_text().replace(first.fingerprint, _fingerprint(first.folder)))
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
