"""The kinds of argument that a declaration lists. Each reads its sizes into a call, and checks itself against it.

`dims` has a word for each dimension: a number, or a name that the first tensor to have it gives a value. `name+1` is
one more, `*name` is any number of dimensions, and `|` divides the ranks that a tensor may have. Each name is a field of
the call, which a search space can use, unless it starts with `_`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from .formats import FORMATS, INDEX, CacheFormat
from .scalars import checked_scale, require_size
from .symbols import Number
from .views import ALIGNMENT, TORCH_NAMES, View

Described = Any  # a call, with each of its arguments, sizes and derived values as an attribute
REQUIRED: Any = object()


class Slot(NamedTuple):
    """What an operator and a program take. An argument is one, or two."""

    name: str
    kind: str  # Tensor, SymInt, bool or float, as in a schema
    optional: bool = False
    written: bool = False
    check: Callable[[str, Any], float] = checked_scale  # of a float
    label: str = ""  # in messages, where that is not its name


class Argument:
    annotation, default, called = "", REQUIRED, ""

    def slots(self, name: str) -> list[Slot]:
        raise NotImplementedError

    def fields(self, name: str) -> Iterator[str]:
        """Those of the call that it gives a value."""
        yield from ()

    def read(self, c: Described, name: str) -> None:
        """All that the outputs' shapes need. `torch.compile` runs it on its own tensors."""

    def check(self, c: Described, name: str) -> None: ...

    def example(self, c: Described, name: str) -> None:
        """Gives it its value in the dense call of a shape, where a number that nothing gives is 1."""
        c.known.setdefault(name, c.known.get(self.called, 1 if self.default is REQUIRED else self.default))


@dataclass
class Size(Argument):
    """A whole number that is not negative. One that defaults to None is no field."""

    default: int | None = REQUIRED
    called: str = ""  # its name in a search space

    def __post_init__(self) -> None:
        self.annotation = "int | None" if self.default is None else "int"

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "SymInt", self.default is None)]

    def fields(self, name: str) -> Iterator[str]:
        yield from () if self.default is None else [self.called or name]

    def check(self, c: Described, name: str) -> None:
        if c[name] is not None:
            require_size(name, c[name])
        c[self.called or name] = c[name]


@dataclass
class Flag(Argument):
    default: bool = False
    annotation = "bool"

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "bool")]

    def fields(self, name: str) -> Iterator[str]:
        yield from () if name == "batch_invariant" else [name]


@dataclass
class Real(Argument):
    """A float that may differ from call to call at no cost."""

    default: float = REQUIRED
    checked: Callable[[str, Any], float] = checked_scale
    annotation = "float"

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "float", check=self.checked)]


@dataclass
class In(Argument):
    dtype: str  # or the key of a form that holds it
    dims: str
    strides: str = ""  # fields, from the first dimension on. A dimension with no name here, or `_`, must be dense.
    _: KW_ONLY
    aligned: bool = False  # whether it has a say in the field `aligned`
    optional: bool = False
    scales: str = ""  # it is needed just where that tensor has 8-bit codes and no scales of its own
    also: str = ""  # another dtype that it may have
    any_strides: bool = False  # `derived` gives a plan its strides
    called: str = ""  # its name in a search space
    is_written = False

    def __post_init__(self) -> None:
        self.optional |= bool(self.scales)
        self.annotation, self.default = ("Tensor | None", None) if self.optional else ("Tensor", REQUIRED)
        self.ranks = [words.split() for words in self.dims.split("|")]
        self.stride_names = self.strides.split()

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "Tensor", self.optional, self.is_written)]

    def fields(self, name: str) -> Iterator[str]:
        yield from (_stem(word) for words in self.ranks for word in words if not word.isdecimal())
        yield from self.stride_names

    def sizes(self, c: Described, words: Sequence[str]) -> list[Number]:
        """A name that has no value yet stays a word."""
        found = []
        for word in words:
            if word.isdecimal() or _stem(word) not in c:
                found.append(int(word) if word.isdecimal() else "..." if word[0] == "*" else word.lstrip("_"))
            else:
                found += list(c[word[1:]]) if word[0] == "*" else [c[_stem(word)] + int(word.endswith("+1"))]
        return found

    def words_for(self, c: Described, label: str, shape: Sequence[Number]) -> list[str]:
        for words in self.ranks:
            is_open = bool(words) and words[0][0] == "*" and _stem(words[0]) not in c
            if len(shape) >= len(words) - 1 if is_open else len(shape) == len(self.sizes(c, words)):
                return words
        wanted = self.sizes(c, self.ranks[0])
        count = f"{'at least ' * is_open}{len(wanted) - is_open} dimension{'s' * (len(wanted) - is_open != 1)}"
        raise ValueError(f"{label} must have {count}, {_listed(wanted)}, but its shape is {list(shape)}")

    def read(self, c: Described, name: str) -> None:
        if (tensor := c[name]) is not None:
            self.read_shape(c, name, tensor.shape)
            if any(form.get(self.dtype) == tensor.dtype for form in c.forms()):
                c[self.dtype] = tensor.dtype

    def read_shape(self, c: Described, label: str, shape: Sequence[Number]) -> list[str]:
        words, sizes = self.words_for(c, label, shape), list(shape)
        if words and words[0][0] == "*":
            sizes[: len(sizes) - len(words) + 1] = [tuple(shape[: len(sizes) - len(words) + 1])]
        for word, size in zip(words, sizes, strict=True):
            if not word.isdecimal() and _stem(word) not in c:
                c[_stem(word)], c.origins[_stem(word)] = size - 1 if word.endswith("+1") else size, label
        return words

    def check(self, c: Described, name: str) -> None:
        view = c[name]
        if self.scales:
            require_scale(name, view is not None, self.scales, c)
        if view is not None:
            self.check_view(c, name, view)
        # A rank that lacks the first dimensions has a stride of 0 there, and so has an absent tensor throughout.
        strides = [] if view is None else [*[0] * (len(self.ranks[0]) - len(view.shape)), *view.strides]
        for field, stride in zip(self.stride_names, [*strides, *[0] * len(self.stride_names)], strict=False):
            if field not in c:
                c[field] = stride
        c[self.called or name] = view

    def check_view(self, c: Described, label: str, view: View) -> None:
        is_key = self.dtype in c.op.compiled
        allowed = [form[self.dtype] for form in c.forms()] if is_key else [self.dtype]
        require_dtype(label, view, [*allowed, *self.also.split()])
        if is_key and not self.also:
            c[self.dtype] = view.dtype
        wanted = self.sizes(c, self.words_for(c, label, view.shape))
        words = self.read_shape(c, label, view.shape)
        if self.sizes(c, words) != list(view.shape):
            raise ValueError(f"{label} must be {_listed(wanted)}, but its shape is {list(view.shape)}")
        if any(word.endswith("+1") and c[_stem(word)] < 0 for word in words):
            raise ValueError(f"{label} is empty. Pass one offset more than there are sequences, starting at 0.")
        self.check_strides(label, view)
        if self.is_written and view.overlaps_itself:
            raise ValueError(f"the rows of {label} overlap: its strides are {view.stride}. Pass a separate tensor.")

    def check_strides(self, label: str, view: View) -> None:
        rank = len(view.shape)
        if self.any_strides or view.is_empty or not rank:
            return
        names = self.stride_names[max(len(self.ranks[0]) - rank, 0) :]
        free = range(rank - 1) if self.dims[0] == "*" else [i for i, name in enumerate(names) if name != "_"]
        for i in reversed(range(rank)):
            if i not in free and not (view.strides[i] == 1 if i == rank - 1 else view.has_one_stride(i, i + 2)):
                what = f"the last dimension of {label}" if i == rank - 1 else label
                raise ValueError(
                    f"{what} must be contiguous, but its strides are {view.stride}. Pass {label}.contiguous()."
                )

    def rows_are_aligned(self, c: Described, name: str) -> bool:
        return not self.aligned or c[name] is None or bool(c[name].rows_are_aligned)

    def layout(self, c: Described) -> tuple[str, list[Number]]:
        """The dtype and the shape of a new one."""
        return c.forms()[0].get(self.dtype, self.dtype), self.sizes(c, self.ranks[0])

    def example(self, c: Described, name: str) -> None:
        """`dense` may have given a View, or True for an optional one that is there."""
        given = c.known.setdefault(name, None)
        if given is True or (given is None and (needs_scale(c, self.scales) if self.scales else not self.optional)):
            dtype, shape = self.layout(c)
            c[name] = View.dense(dtype, [1 + one.endswith("+1") if isinstance(one, str) else one for one in shape])


@dataclass
class InOut(In):
    """A tensor that the caller must pass, and that the call writes to."""

    is_result: bool = False
    is_written = True


@dataclass
class Out(In):
    """A result. It is allocated unless the caller passes one."""

    may_be: str = ""  # inputs that it may be, where it has their very layout
    when: Callable[[Described], Any] | None = None  # otherwise it is None
    is_written = is_result = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.annotation, self.default, self.optional = "Tensor | None", None, self.when is not None

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "Tensor", optional=True, written=True)]

    def example(self, c: Described, name: str) -> None:
        c[name] = None


@dataclass
class Pair(In):
    """Whole rows, or a pair that has their RoPE channels apart. A plan gets the whole as both parts."""

    _: KW_ONLY
    rope: In

    def __post_init__(self) -> None:
        super().__post_init__()
        self.annotation = "Tensor | tuple[Tensor, Tensor]"

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "Tensor"), Slot(f"{name}_rope", "Tensor", optional=True, label=f"{name}[1]")]

    def fields(self, name: str) -> Iterator[str]:
        yield from (*super().fields(name), *self.rope.stride_names, "rope_offset")

    def check(self, c: Described, name: str) -> None:
        first, second, [rope] = c[name], c[f"{name}_rope"], self.rope.sizes(c, self.rope.ranks[0][-1:])
        if second is None:
            self.check_view(c, name, first)
        else:
            width = self.sizes(c, self.ranks[0])[-1]
            if width < rope:
                raise ValueError(f"{name} is a pair, so a row must end in {rope} RoPE channels, but it is {width} wide")
            words = [*self.ranks[0][:-1], str(int(width - rope))]
            In(self.dtype, " ".join(words), self.strides).check_view(c, f"{name}[0]", first)
            self.rope.check_view(c, f"{name}[1]", second)
        c[f"{name}_rope"] = part = first if second is None else second
        c["rope_offset"], c["_is_pair"] = part.shape[-1] - rope, second is not None
        for names, view in ((self.stride_names, first), (self.rope.stride_names, part)):
            c.update({field: stride for field, stride in zip(names, view.strides, strict=False) if field not in c})

    def example(self, c: Described, name: str) -> None:
        super().example(c, name)
        c[f"{name}_rope"] = None

    def rows_are_aligned(self, c: Described, name: str) -> bool:
        return super().rows_are_aligned(c, name) and super().rows_are_aligned(c, f"{name}_rope")


@dataclass
class Cache(In):
    """A paged cache in one of `formats`. Its own gives the call `_latent`, `_rope`, `_width` and `_format`."""

    dtype: str = "kv_dtype"
    dims: str = "pages page_size _row"
    strides: str = "page_stride slot_stride"
    _: KW_ONLY
    formats: Sequence[CacheFormat]
    aligned: bool = True
    is_written: bool = False

    def read_format(self, c: Described, name: str) -> None:
        """It comes before all else. A cache that fits none is checked against the likeliest."""
        shape, dtype = (c[name].shape, c[name].dtype) if name in c else ((), c[self.dtype])
        rows = [one for one in self.formats if shape and one.row == shape[-1]] or self.formats
        one = next((one for one in rows if one.is_fp8 == (dtype == "fp8")), rows[0])
        c.update({"_format": one, "_latent": one.latent, "_rope": one.rope, "_width": one.width, "_row": one.row})

    def check(self, c: Described, name: str) -> None:
        view, own = c[name], c["_format"]
        found = (view.shape[-1:], view.dtype == "fp8")
        if other := next((one for one in FORMATS if one != own and ((one.row,), one.is_fp8) == found), None):
            raise ValueError(f"{name} is {other}. Give a cache that is {', or '.join(map(str, self.formats))}.")
        require_dtype(name, view, ["fp8"] if own.is_fp8 else [form[self.dtype] for form in c.forms()])
        super().check(c, name)
        if own.holds_scales and not (view.is_empty or view.rows_are_aligned):
            raise ValueError(f"each row of {name} must start on a {ALIGNMENT}-byte boundary. Pass {name}.clone().")


@dataclass
class IndexCache(In):
    """The indexer's, which gives the call `_pages` and `_page_size`. Engines label a page's bytes in three ways."""

    dtype: str = "fp8"
    dims: str = f"_pages _page_bytes | _pages _keys {INDEX.row} | _pages _keys 1 {INDEX.row}"
    _: KW_ONLY
    aligned: bool = True
    is_written: bool = False

    def fields(self, name: str) -> Iterator[str]:
        yield "page_stride"

    def read(self, c: Described, name: str) -> None:
        c["_page_size"] = math.prod(c[name].shape[1:]) // INDEX.row

    def check(self, c: Described, name: str) -> None:
        self.check_view(c, name, view := c[name])
        self.read(c, name)
        if math.prod(view.shape[1:]) % INDEX.row:
            raise ValueError(f"a page of {name} must have {INDEX.row} bytes for each key, but it has {view.shape[1]}")
        c["page_stride"] = view.strides[0]

    def check_strides(self, label: str, view: View) -> None:
        is_dense = view.strides[-1] == 1 and view.has_one_stride(1, len(view.shape))
        if not (view.is_empty or (is_dense and view.starts_on(4) and view.strides[0] % 4 == 0)):
            raise ValueError(f"each page of {label} must be contiguous and start on a 4-byte boundary. Pass a copy.")

    def rows_are_aligned(self, c: Described, name: str) -> bool:
        return bool(c[name].merged(1, len(c[name].shape)).rows_are_aligned)

    def example(self, c: Described, name: str) -> None:
        c[name] = View.dense("fp8", (c.known.get("_pages", 1), c.page_size * INDEX.row))


@dataclass
class Scale(Argument):
    """That of an e4m3 tensor: a float, or one float32 on the device. A plan gets the tensor or None, and a factor."""

    of: str
    annotation, default, dtype, optional = "float | Tensor | None", None, "fp32", True

    def slots(self, name: str) -> list[Slot]:
        return [Slot(name, "Tensor", optional=True), Slot(factor_of(name), "float", optional=True, label=name)]

    def check(self, c: Described, name: str) -> None:
        view, factor = c[name], c[factor_of(name)]
        require_scale(name, view is not None or factor is not None, self.of, c, "Pass 1.0 if it is not scaled.")
        if view is not None:
            if math.prod(view.shape) != 1:
                raise ValueError(f"{name} must hold one number, but its shape is {list(view.shape)}")
            require_dtype(name, view, ["fp32"])
        c[factor_of(name)] = 1.0 if factor is None else factor

    def example(self, c: Described, name: str) -> None:
        c[name], c[factor_of(name)] = None, 1.0 if needs_scale(c, self.of) else None


def factor_of(scale: str) -> str:
    return f"{scale.removesuffix('_scale')}_factor"


def needs_scale(c: Described, name: str) -> bool:
    return c[name].itemsize == 1 and not ("_format" in c and c["_format"].holds_scales)


def require_scale(name: str, is_given: bool, of: str, c: Described, fix: str = "Pass the scales of its codes.") -> None:
    found = f"{of} is {c[of].memory.torch_dtype}"
    if needs_scale(c, of) and not is_given:
        raise ValueError(f"{found}, so the call needs {name}. {fix}")
    if is_given and not needs_scale(c, of):
        cause = f"{of} holds its own scales" if c[of].itemsize == 1 else f"{name} is only for 8-bit codes, but {found}"
        raise ValueError(f"{cause}. Leave {name} out.")


def require_dtype(label: str, view: View, dtypes: Sequence[str]) -> None:
    if view.dtype not in dtypes:
        names = (f"torch.{name}" for dtype in dict.fromkeys(dtypes) for name in TORCH_NAMES[dtype])
        raise TypeError(f"{label} must be {' or '.join(names)}, not {view.memory.torch_dtype}")


def _stem(word: str) -> str:
    return word.lstrip("*").removesuffix("+1")


def _listed(sizes: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
