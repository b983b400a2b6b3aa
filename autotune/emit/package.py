"""Assembles the files of a dispatch package. The same tables and code always give the same bytes."""

import keyword
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from posixpath import normpath

from .. import __version__
from ..codegen.builder import Builder
from ..codegen.functions import functions_source
from ..codegen.recipe import CompileError, recipe_for
from ..codegen.render import environment
from ..errors import UserError
from ..files import digest
from ..ops.own import packaged
from ..paths import PACKAGE
from ..runtime import layer
from ..runtime.declare import Op
from ..runtime.selection import ARCHS, Found
from ..tables.catalog import Listing
from .row_warnings import row_warnings

Files = dict[str, bytes]  # by path within the package

DEFAULT_NAME = "mla_kernels"
PLUGIN = "runtime/vllm_plugin/__init__.py"  # a package with the layer has it
_NEEDED_MODULES = {"autotune", "cuda", "numpy", "torch", "triton", "vllm"}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z](\w{0,60}[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise UserError(f"--name {name!r} cannot be imported. Use letters, digits and _, as in {DEFAULT_NAME}.")
    if name in sys.stdlib_module_names | _NEEDED_MODULES:
        raise UserError(f"--name {name!r} would hide the module of that name. Choose another.")


def parse_arch(text: str) -> int:
    found = re.fullmatch(r"(?:sm_?)?([0-9]+)a?", text.lower())
    if not found or int(found[1]) not in ARCHS:
        problem = f"--arch {text} is not supported" if found else f"unknown --arch {text!r}"
        raise UserError(f"{problem}. Choose from: {', '.join(f'sm_{arch}' for arch in ARCHS)}.")
    return int(found[1])


def visible_archs() -> set[int]:
    """Asks nvidia-smi, because starting CUDA in a server's process would stop it from forking."""
    if not shutil.which("nvidia-smi"):
        return set()
    answer = subprocess.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv"], capture_output=True, text=True)
    return {int(major + minor) for major, minor in re.findall(r"(?m)^(\d+)\.(\d)$", answer.stdout)} & set(ARCHS)


def package_files(listings: Sequence[Listing], builder: Builder, say: Callable[[str], None]) -> tuple[Files, str]:
    """The files, and the package's version, which ends in a hash of them so that pip sees each change."""
    ops = {one.space.op.name: op for one in listings if isinstance(op := one.space.op.signature, Op)}
    files: Files = {"py.typed": b""}
    has_layer = set(layer.OPERATIONS) <= set(ops)
    sources = (path for path in (PACKAGE / "runtime").rglob("*.py") if has_layer or path.parent.name != "vllm_plugin")
    files |= {str(path.relative_to(PACKAGE)): path.read_bytes() for path in sources}
    for listing in listings:
        files |= _kernel_files(listing, builder)
        if own := listing.space.op.file:
            files[f"runtime/ops/{listing.space.op.name}.py"] = packaged(own).encode()
    for warning in (one for listing in listings for one in row_warnings(listing, builder)):
        say(warning)
    files["table.py"] = render("table.py", listings=listings, has_layer=has_layer, python=ascii, Found=Found)
    public = [name for name in ops if name not in (*layer.GLUE, *layer.SPARSE_GLUE, *layer.FUSED, *layer.SPARSE_FUSED)]
    functions = functions_source(map(ops.__getitem__, public), is_public=True)
    contents = {"ops": ops, "public": public, "has_layer": has_layer, "functions": functions}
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
