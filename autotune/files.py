"""Reading users' JSON and YAML, and writing files so that a kill leaves the old contents or the new."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from .errors import UserError

MAX_FILE_BYTES = 16 << 20
MAX_YAML_BYTES, MAX_YAML_VALUES = 256 << 10, 100_000  # the second with every alias written out
DRAFT = ".tilefit-draft-"  # starts the name of a folder that holds only unfinished files


def read_text(path: Path, most_bytes: int = MAX_FILE_BYTES) -> str:
    from bs4 import UnicodeDammit  # slow to import, and a compile process reads no text

    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > most_bytes:
        raise UserError(f"{path} is larger than {most_bytes / 2**20:g} MiB. Check that it is the right file.")
    return str(UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup) if data else ""


def _syntax_error(path: Path, text: str, position: int, problem: str) -> UserError:
    """Quotes the line with escapes, so that a tab or a no-break space shows."""
    before, after = text[:position].rpartition("\n")[2], text[position:].partition("\n")[0].rstrip("\r")
    where = f"at {before[-40:] + after[:40]!r}" if text[position:].strip() else "where the file ends"
    line = text.count("\n", 0, position) + 1
    return UserError(f"{path}:{line}: {problem}, {where}. Correct or restore the file.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} appears twice")
    return found


def read_json(path: Path, *, keeps_last: bool = True) -> Any:
    """Of two equal keys, other programs keep the last. In a file that we write back, that would lose the first."""
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty. Restore the file.")
    try:
        return json.loads(text, object_pairs_hook=None if keeps_last else _without_repeats)
    except json.JSONDecodeError as error:
        raise _syntax_error(path, text, error.pos, f"not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not usable JSON: {error}. Correct or restore the file.") from None


class _CarefulLoader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML keeps the last of two equal keys, which would silently drop a variant or a constraint."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """A few lines of aliases can stand for billions of values, or for no end of them."""
        nodes = [node]
        for one in nodes:
            if isinstance(one, yaml.CollectionNode):
                nodes += itertools.chain(*one.value) if isinstance(one, yaml.MappingNode) else one.value
            if len(nodes) > MAX_YAML_VALUES:
                raise ValueError(f"with its aliases written out, it has over {MAX_YAML_VALUES:,} values")
        return super().construct_document(node)


def read_yaml(path: Path) -> Any:
    text = read_text(path, MAX_YAML_BYTES)
    try:
        return yaml.load(text, _CarefulLoader)
    except yaml.MarkedYAMLError as error:
        if (pasted := text.find(":\N{NO-BREAK SPACE}")) >= 0:  # YAML notices it only on a later line
            raise _syntax_error(path, text, pasted, "not valid YAML: a no-break space follows a colon") from None
        position = error.problem_mark.index if error.problem_mark else 0
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise _syntax_error(path, text, position, f"not valid YAML: {problem}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:  # as in `!!bool 7`
        raise UserError(f"{path}: not usable YAML: {error}. Correct the file.") from None


def require_writable(folder: Path, fix: str) -> None:
    """Lets a long job fail before its work and not after. It creates nothing."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}. {fix}") from None


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A write to a full disk fails with no file's name. This gives it one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A scratch folder from which files can move into `folder` at once. Lock `folder` first, if others write there."""
    with writing(folder), tempfile.TemporaryDirectory(dir=folder, prefix=DRAFT) as name:
        yield Path(name)


def write_atomically(path: Path, text: str | bytes) -> None:
    with drafting(path.parent) as draft, writing(path):
        with (draft / path.name).open("wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        (draft / path.name).replace(path)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Excludes other processes that lock this folder. The system lets go when a holder dies, and its drafts go now."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        for draft in folder.glob(f"{DRAFT}*"):
            shutil.rmtree(draft, ignore_errors=True)
        yield
    finally:
        os.close(handle)


def digest(*parts: str | bytes) -> str:
    """A short hash that also depends on where one part ends and the next begins."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:16]
