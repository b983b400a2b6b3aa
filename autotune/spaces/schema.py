"""The keys of a search-space file. docs/search-spaces.md explains them."""

from dataclasses import dataclass, field

FORMAT = 1
SCRATCH_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int8": 1, "int32": 4}

Source = int | bool | str  # an expression as it is written


@dataclass(frozen=True)
class Scratch:
    dtype: str
    shape: list[Source]
    when: Source = True


@dataclass(frozen=True)
class TensorMap:
    of: str
    shape: list[Source]
    strides: list[Source]
    box: list[Source]
    swizzle: int = 0


@dataclass(frozen=True)
class Launch:
    entry: str
    grid: list[Source]
    args: dict[str, Source] | list[Source] = field(default_factory=dict)  # by parameter, or all of them in order
    when: Source = True
    chained: Source = False
    threads: Source = 128  # CUDA
    shared: Source = 0
    warps: Source = 4  # Triton
    stages: Source = 3
    registers: Source = 0  # the most for a thread, or 0 to leave it to ptxas
    cluster: Source = 1  # CUDA: blocks along the grid's first axis
    cooperative: Source = False


@dataclass(frozen=True)
class VariantEntry:
    template: str | None = None
    vendor: bool = False
    arch_specific: bool = False  # CUDA: built for the `a` target on later cards too, as it always is on sm_90
    knobs: dict[str, list[int]] = field(default_factory=dict)
    derived: dict[str, Source] = field(default_factory=dict)
    constraints: dict[str, Source] = field(default_factory=dict)
    heuristics: dict[str, Source] = field(default_factory=dict)
    scratch: dict[str, Scratch] = field(default_factory=dict)
    tensor_maps: dict[str, TensorMap] = field(default_factory=dict)
    divisible: dict[str, int] = field(default_factory=dict)
    launches: list[Launch] = field(default_factory=list)


@dataclass(frozen=True)
class Listed:
    variant: str
    config: dict[str, int] = field(default_factory=dict)
    up_to: dict[str, int] = field(default_factory=dict)  # the most that it is chosen for, of any numbers of the call


@dataclass(frozen=True)
class Fallback(Listed):
    when: Source = True


@dataclass(frozen=True)
class Series:
    """Kernels that give a row the same bits as each other, in any batch."""

    kernels: list[Listed]
    when: Source = True


@dataclass(frozen=True)
class SpaceFile:
    op: str
    variants: dict[str, VariantEntry] = field(default_factory=dict)
    format: int = 1
    only: bool = False
    fallbacks: list[Fallback] = field(default_factory=list)
    invariant: list[Series] = field(default_factory=list)
    like: str | None = None  # an operation whose built-in file this one starts from
    declaration: str | None = None  # the Python file, beside this one, that declares a user's `op`
