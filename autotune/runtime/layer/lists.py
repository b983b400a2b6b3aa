"""A sparse layer's lists of slots. Nothing here needs torch."""

from ..symbols import cdiv, least
from ..views import View
from .step import Step

LIST_STEP = 128  # a list is cut to whole tiles of sparse_mla


def filled_part(step: Step, lists: View) -> View:
    """The rest of a list is padding, which takes time. But its width decides how attention splits it."""
    if step.options.batch_invariant:
        return lists
    return lists[:, : least(cdiv(step.kv_len, LIST_STEP) * LIST_STEP, lists.shape[1])]


def _as_heads(lists: View) -> View:
    (rows, topk), width = lists.shape, 2 * LIST_STEP
    return View(
        lists.memory, (rows, topk // LIST_STEP, width), (2 * lists.strides[0], width, 1), 2 * lists.offset, "fp16"
    )


def move_lists(step: Step, target: View, source: View, rows: View) -> None:
    """layer_rows copies any bits as 16-bit channels, in a quarter of the host's time that torch takes."""
    card, is_aligned = step.program.card, source.rows_are_aligned and target.rows_are_aligned
    if card and card.runs("layer_rows") and source.shape[1] % LIST_STEP == 0 and is_aligned:
        step.call("layer_rows", x=_as_heads(source), sources=rows, out=_as_heads(target))
    else:
        step.program.select_rows(target, source, rows)
