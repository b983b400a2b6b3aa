"""Assembles the files of a dispatch package. The same tables and code always give the same bytes."""

import keyword
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from posixpath import normpath

from .. import __version__
from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..codegen.recipe import CompileError, recipe_for
from ..codegen.render import environment
from ..errors import UserError
from ..files import digest
from ..ops import operation_names
from ..paths import PACKAGE
from ..runtime import layer
from ..tables.arrangements import arrangement_of, build_steps, layer_catalog
from ..tables.catalog import Listing
from ..tables.format import Table
from ..tables.rows import build_forms, freshness

Files = dict[str, bytes]  # by path within the package

DEFAULT_NAME = "mla_kernels"
ARCHS = (80, 86, 87, 89, 90, 100, 103, 120, 121)
_NEEDED_MODULES = {"autotune", "cuda", "numpy", "torch", "triton"}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z](\w{0,60}[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise UserError(f"--name {name!r} cannot be imported. Use letters, digits and _, as in {DEFAULT_NAME}.")
    if name in sys.stdlib_module_names | _NEEDED_MODULES:
        raise UserError(f"--name {name!r} would hide the module of that name. Choose another.")


def parse_arch(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?([0-9]+)a?", text.lower())
    if not found or int(found[1]) not in ARCHS:
        raise UserError(f"unknown --arch {text!r}. Choose from: {', '.join(f'sm_{arch}' for arch in ARCHS)}.")
    return int(found[1])


def visible_archs() -> set[int]:
    """Asks nvidia-smi, because starting CUDA in a server's process would stop it from forking."""
    if not shutil.which("nvidia-smi"):
        return set()
    answer = subprocess.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv"], capture_output=True, text=True)
    return {int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", answer.stdout)} & set(ARCHS)


def package_files(listings: Sequence[Listing], builder: Builder, say: Callable[[str], None]) -> tuple[Files, str]:
    """The files, and the package's version, which ends in a hash of them so that pip sees each change."""
    by_name = {listing.space.op.name: listing for listing in listings}
    layer_tables = by_name.pop(layer.TABLE).tables if layer.TABLE in by_name else {}
    if missing := [name for name in (*layer.OPERATIONS, *layer.FUSED) if layer_tables and name not in by_name]:
        raise UserError(f"the rows of {layer.TABLE} run {', '.join(missing)}. Name those too, or name no operation.")
    listings, layer_rows = list(by_name.values()), layer_catalog(layer_tables, by_name)
    ops = {listing.space.op.name: listing.space.op.signature.calls for listing in listings}
    files: Files = {"py.typed": b""}
    has_layer = set(layer.OPERATIONS) <= set(ops)
    left_out = set(operation_names()) - set(ops) | (set() if has_layer else {"layer"})
    for path in (PACKAGE / "runtime").rglob("*.py"):
        if path.parent.name not in left_out:
            files[str(path.relative_to(PACKAGE))] = path.read_bytes()
    for listing in listings:
        files |= _kernel_files(listing, builder)
        space = listing.space
        for slug, table in listing.tables.items():
            kernels = ((space.candidate(row.variant, row.config), row.shape) for row in table.rows)
            _report_unmeasured(slug, table, [build_forms(builder, space, *one, table.gpu.arch) for one in kernels], say)
    spaces = {name: listing.space for name, listing in by_name.items()}
    for slug, table in layer_tables.items():
        gpu = table.gpu.as_gpu()
        builds = [build_steps(builder, spaces, arrangement_of(r, spaces, gpu), r.shape, gpu.arch) for r in table.rows]
        _report_unmeasured(slug, table, [own.values() for own in builds], say)
    files["table.py"] = render("table.py", listings=listings, layer=layer_rows if has_layer else None, python=ascii)
    contents = {
        "ops": ops,
        "glue": (*layer.GLUE, *layer.SPARSE_GLUE, *layer.FUSED),
        "layer_ops": layer.OPERATIONS if has_layer else (),
        "sparse_ops": layer.SPARSE_OPERATIONS if has_layer and set(layer.SPARSE_OPERATIONS) <= set(ops) else (),
    }
    files["__init__.py"] = render("__init__.py", **contents, version="")  # so that the hash covers it too
    version = f"{__version__}+h{digest(*(part for item in sorted(files.items()) for part in item))[:8]}"
    files["__init__.py"] = render("__init__.py", **contents, version=version)
    return files, version


def render(file: str, **values: object) -> bytes:
    return environment().get_template(f"dispatch/{file}.j2").render(values).encode()


def _kernel_files(listing: Listing, builder: Builder) -> Files:
    recipes = {name: recipe_for(listing.space, *order) for name, order in listing.orders.items()}
    files: Files = {}
    for name, build in {name: builder.follow(recipe) for name, recipe in recipes.items()}.items():
        try:
            kernel = build.result()
        except CompileError as error:
            raise UserError(f"{name} does not compile: {error}\n  Correct its template, or tune again.") from None
        files |= {f"kernels/{name}/{file}": (kernel.folder / file).read_bytes() for file in kernel.files}
        headers = recipes[name].headers.items()
        files |= {normpath(f"kernels/include/{path.replace('..', '_')}"): text.encode() for path, text in headers}
    return files


def _report_unmeasured(
    slug: str, table: Table, builds: Sequence[Iterable[Future[Kernel]]], say: Callable[[str], None]
) -> None:
    """`builds` are those of each row."""
    states = [freshness(row, [build.result() for build in own]) for row, own in zip(table.rows, builds, strict=True)]
    for state, cause in (("stale", "their code has changed"), ("unverified", "another compiler built them")):
        if count := sum(found == state for found in states):
            say(
                f"warning: {count} of {len(states)} rows of {slug}/{table.op} are {state}: {cause} since "
                "they were measured. Run `tilefit check --update` on that card before serving them."
            )
