"""The part of a table that some models use."""

from collections.abc import Sequence
from dataclasses import replace

from ..ops import Operation
from ..workloads.models import Deployment
from .format import Table


def narrowed(op: Operation, table: Table, wanted: Sequence[Deployment]) -> Table:
    """The rows that serve those deployments, with any dtype, weights and page size. With no deployment, all."""
    if op.file:  # nothing says which models call a user's operation
        return table
    wanted = [replace(deployment, fp8_weights=True) for deployment in wanted]  # which only adds keys
    names = [name for name in op.signature.keys if name not in (*op.signature.compiled, *op.signature.lenders)]
    called = [fixed for deployment in wanted for fixed in (*op.keys_for(deployment), *op.further_keys(deployment))]
    keys = [[fixed[name] for name in names] for fixed in called]
    return replace(table, rows=[row for row in table.rows if not wanted or [row.shape[name] for name in names] in keys])
