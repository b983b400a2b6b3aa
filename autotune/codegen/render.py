"""Renders a variant's template, and gathers the headers that it includes."""

import atexit
import functools
import re
import resource
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from ..errors import UserError
from ..files import digest, read_text
from ..paths import SEARCH_SPACES, TEMPLATES
from ..process import Child, ChildFailed
from ..spaces.variant import Variant

RENDER_LIMIT_S, RENDER_BYTES, MAX_SOURCE = 10, 512 << 20, 4 << 20

_LESS_WORK = "Leave long loops to the kernel's own language."
_RENDERER, _RENDERER_LOCK = Child(), threading.Lock()
atexit.register(_RENDERER.stop)
_REFERENCE = re.compile(r"""^\s*(?:#\s*include|\{%[-+]?\s*(?:from|import|include|extends))\s*["']([^"']+)["']""", re.M)


@functools.cache
def environment(beside: Path = TEMPLATES) -> jinja2.Environment:
    """Looks for a name beside the search-space file first, then among the built-in templates."""

    def load(name: str) -> str | None:
        found = (folder / name for folder in (beside, TEMPLATES) if (folder / name).is_file())
        return next(map(read_text, found), None)

    return SandboxedEnvironment(
        loader=jinja2.FunctionLoader(functools.cache(load)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(variant: Variant, constants: Mapping[str, Any]) -> str:
    """Jinja's sandbox bounds neither time nor memory, so a user's template gets a process that does."""
    job = variant.file.parent, str(variant.entry.template), dict(constants), variant.place
    if variant.file.parent == SEARCH_SPACES:
        return _render(*job)
    try:
        with _RENDERER_LOCK:
            return _RENDERER.call(RENDER_LIMIT_S, _render_within_memory, *job)
    except ChildFailed as failure:
        raise UserError(f"{variant.entry.template} did not render: {failure}. {_LESS_WORK}") from None


def _render_within_memory(beside: Path, name: str, constants: Mapping[str, Any], place: str) -> str:
    _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (RENDER_BYTES if ceiling < 0 else min(RENDER_BYTES, ceiling), ceiling))
    source = _render(beside, name, constants, place)
    if len(source) > MAX_SOURCE:
        raise UserError(f"{name} renders to over {MAX_SOURCE >> 20} MiB. {_LESS_WORK}")
    return source


def _render(beside: Path, name: str, constants: Mapping[str, Any], place: str) -> str:
    try:
        return environment(beside).get_template(name).render(constants)
    except MemoryError:
        raise UserError(f"{name} needs over {RENDER_BYTES >> 20} MiB to render. {_LESS_WORK}") from None
    except jinja2.TemplateNotFound as error:
        raise UserError(f"{place}: there is no template {error.name}. Put it beside that file.") from None
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"{error.name or name}:{error.lineno}: {error.message}. Correct the template.") from None
    except UserError:
        raise
    except Exception as error:  # a template calls Python, and can raise anything
        raise UserError(f"{name}: {error!r}. A template may use its knobs and what follows from them alone.") from None


def referenced_files(source: str, beside: Path = TEMPLATES) -> dict[str, str]:
    """What `source` includes or imports, directly or not, by name. The compiler reports a missing one."""
    templates, found = environment(beside), dict[str, str]()
    assert templates.loader
    waiting = _REFERENCE.findall(source)
    while waiting:
        if (name := waiting.pop()) not in found:
            try:
                found[name] = templates.loader.get_source(templates, name)[0]
            except jinja2.TemplateNotFound:
                continue
            waiting += _REFERENCE.findall(found[name])
    return dict(sorted(found.items()))


def template_digest(variant: Variant) -> str:
    """Changes with the template or anything that it draws on."""
    return digest(*referenced_files(f'#include "{variant.entry.template}"', variant.file.parent).values())
