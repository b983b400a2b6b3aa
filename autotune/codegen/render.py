"""Renders a variant's template, and gathers the headers that it includes."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from ..errors import UserError
from ..files import digest, read_text
from ..paths import TEMPLATES
from ..spaces.variant import Variant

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
    name = str(variant.entry.template)
    try:
        return environment(variant.file.parent).get_template(name).render(constants)
    except jinja2.TemplateNotFound as error:
        raise UserError(f"{variant.place}: there is no template {error.name}. Put it beside that file.") from None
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
