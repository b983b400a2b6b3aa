"""What a row of the whole layer says, and the catalog that follows from such rows."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from ..codegen.builder import Builder
from ..codegen.kernel import Kernel
from ..ops import operations
from ..ops.layer_step import OPERATION
from ..ops.layer_step.steps import step_shapes
from ..ops.mla_decode.lengths import UNBOUNDED
from ..runtime import layer
from ..runtime.layer.rows import DecodeRow, LayerCatalog, LayerRows, SwitchRow
from ..runtime.layer.signature import FUSES, STEPS, operation_of
from ..runtime.selection import Gpu
from ..runtime.signature import MAX_POSITIONS, Shape
from ..spaces.space import Candidate, Space, load_space
from .catalog import Listing
from .format import Result
from .overlay import Layers

Arrangement = Mapping[str, Candidate]  # by step. One that is left out runs as it would outside the layer.

SWITCH, ABSORB_UP_TO = "switch", "absorb_up_to"  # the variant and the one knob of a row that is not a decode step


def without_replaced(arrangement: Arrangement) -> Arrangement:
    """In the order of STEPS."""
    replaced = {step for fused in FUSES.keys() & arrangement.keys() for step in FUSES[fused]}
    return {step: arrangement[step] for step in STEPS if step in arrangement.keys() - replaced}


def variant_of(arrangement: Arrangement) -> str:
    return "_".join(["fused", *fused]) if (fused := [step for step in FUSES if step in arrangement]) else "unfused"


def timed_shape(row: Result) -> Shape:
    """That of any row's times. A switch is timed at its limit."""
    is_switch = row.variant == SWITCH and ABSORB_UP_TO in row.config
    return {**row.shape, "q_len": row.config[ABSORB_UP_TO]} if is_switch else row.shape


def arrangement_of(row: Result, spaces: Mapping[str, Space], gpu: Gpu) -> Arrangement:
    """Raises LookupError, with the reason, if the spaces cannot build the row."""
    is_switch = row.shape["q_len"] != 1
    if is_switch and not 0 < row.config.get(ABSORB_UP_TO, 0) <= int(row.shape["q_len"]):
        raise LookupError(f"its config needs an {ABSORB_UP_TO} from 1 to its q_len")
    arrangement, shapes = {}, step_shapes(row.shape)
    for step, kernel in (row.steps or {}).items():
        if step not in STEPS:
            raise LookupError(f"the layer has no step named {step!r}")
        space = spaces[operation_of(step, str(row.shape["weights"]))]
        arrangement[step] = candidate = space.candidate(kernel.variant, kernel.config)
        if broken := space.broken_constraint(candidate, shapes[step], gpu):
            raise LookupError(f"{candidate} of the step {step} breaks its constraint {broken}")
    if row.variant != (variant := SWITCH if is_switch else variant_of(arrangement)):
        raise LookupError(f"its variant is {row.variant!r}, but its q_len and steps make it {variant}")
    return without_replaced(arrangement)


def layer_spaces(additions: Sequence[Path] = ()) -> dict[str, Space]:
    """Of every operation that a dense layer can run."""
    return {op.name: load_space(op, additions) for op in operations([*layer.OPERATIONS, *layer.FUSED])}


def build_steps(
    builder: Builder, spaces: Mapping[str, Space], arrangement: Arrangement, shape: Shape, arch: int
) -> dict[str, Future[Kernel]]:
    return {
        step: builder.build(spaces[operation_of(step, shape["weights"])], candidate, step_shapes(shape)[step], arch)
        for step, candidate in arrangement.items()
    }


def buildable_arrangement(row: Result, listings: Mapping[str, Listing], gpu: Gpu) -> Arrangement:
    """Raises LookupError, with the reason, if a kernel of the row is gone."""
    arrangement = arrangement_of(row, {name: listing.space for name, listing in listings.items()}, gpu)
    for step, candidate in arrangement.items():
        listing = listings[operation_of(step, str(row.shape["weights"]))]
        listing.require_buildable(candidate, step_shapes(row.shape)[step], gpu.arch)
    return arrangement


def layer_catalog(layers: Layers, listings: Mapping[str, Listing]) -> LayerCatalog:
    """Orders each kernel that the rows name from the listing of its operation. A row that lacks one is left out."""

    def decode_row(row: Result, gpu: Gpu) -> DecodeRow:
        shapes, kernels = step_shapes(row.shape), {}
        for step, candidate in buildable_arrangement(row, listings, gpu).items():
            listing = listings[operation_of(step, str(row.shape["weights"]))]
            kernels[step] = listing.order(candidate, listing.space.op.form(shapes[step]), gpu.arch)
        kv_len = int(row.shape["kv_len"])
        is_unbounded = kv_len >= UNBOUNDED and row.variant != SWITCH  # it was timed on lengths of every kind
        q_len, batch = int(row.shape["q_len"]), int(row.shape["batch"])
        return DecodeRow(q_len, batch, MAX_POSITIONS if is_unbounded else kv_len, kernels)

    catalog: dict[Gpu, list[LayerRows]] = {}
    for is_own, _, table in layers.each():
        gpu, models = table.gpu.as_gpu(), []
        for key, group in itertools.groupby(table.rows, lambda row: OPERATION.key(row.shape)):
            rows = []
            for row in group:
                with contextlib.suppress(LookupError):
                    rows.append((row, decode_row(row, gpu)))
            decode = [own for row, own in rows if row.variant != SWITCH]
            switches = [SwitchRow(own.kv_len, row.config[ABSORB_UP_TO]) for row, own in rows if row.variant == SWITCH]
            models.append(LayerRows(key, decode, switches, is_own))
        catalog[gpu] = [*models, *catalog.get(gpu, ())]
    return catalog
