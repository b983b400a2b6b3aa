"""The float32 answer of an attention operation, and how far a kernel may be from it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..runtime.formats import MLA
from ..runtime.reference.softmax import Piece
from .problem import Expected

# Rounding the weights and the splits' outputs gives independent errors, each at most one rounding of a term p * v.
# Their sum has a standard deviation under 0.6 roundings of sqrt(sum (p * v)^2), so this is ten of those.
ROUNDINGS_OF_THE_TERMS = 6
ROUNDINGS_OF_THE_SUM = 2  # a split's output, and then the result
SUBNORMAL = torch.finfo(torch.float16).tiny  # a smaller number is rounded as coarsely as this one
TRUNCATION_PER_KEY = 2**-27  # tensor cores cut their float32 sums, by up to 2^-23 for every 16 terms
SCORE_NOISE = 2**-19  # of |q| * |k|, for the same reason
LSE_NOISE = 2**-15  # the float32 sum, exp2 and log2. One key among 16,000 equal ones is twice this.
# Rounding a query's channels to 11 bits gives independent errors too, so likewise this is ten standard deviations.
QUERY_ROUNDINGS = ROUNDINGS_OF_THE_TERMS * 2**-11


def answer(
    q: Tensor, pieces: Iterable[Piece], width: int = MLA.latent, rounded: Tensor | None = None
) -> dict[str, Expected]:
    """For q [batch, q_len, heads, any] and values of that `width`. A row that sees no key must be exactly 0 and -inf.

    `rounded` marks the heads whose queries a kernel may round to 11 bits, once it has scaled them.
    """
    rows = q.shape[:3]
    out = Expected(*torch.zeros(2, *rows, width, device=q.device))
    lse = Expected(torch.full(rows, -torch.inf, device=q.device), torch.zeros(rows, device=q.device))
    for piece in pieces:
        piece.put(out.value, piece.out)
        piece.put(lse.value, piece.lse)
        out_tolerance, lse_tolerance = _out_tolerance(piece, torch.finfo(q.dtype).eps / 2), _lse_tolerance(piece)
        if rounded is not None:
            errors = piece.queries * (QUERY_ROUNDINGS * rounded[piece.place].reshape(*piece.lse.shape, 1))
            out_tolerance += _out_shift(piece, errors)
            lse_tolerance += torch.linalg.vector_norm(errors * (piece.weights @ piece.keys), dim=-1)
        piece.put(out.tolerance, out_tolerance)
        piece.put(lse.tolerance, lse_tolerance)
    return {"out": out, "lse": lse}


def _out_tolerance(piece: Piece, rounding: float) -> Tensor:
    top = piece.weights.amax(-1, keepdim=True)
    least = SUBNORMAL * top if piece.counts is None else SUBNORMAL * top * piece.counts  # repeats round alike
    terms = (piece.weights.maximum(least).square_() @ piece.values.square()).sqrt_()
    relative = ROUNDINGS_OF_THE_SUM * rounding + TRUNCATION_PER_KEY * piece.keys.shape[1]
    sums = piece.out.abs().clamp_(min=SUBNORMAL * (top > 0))
    return terms.mul_(ROUNDINGS_OF_THE_TERMS * rounding).add_(sums, alpha=relative)


def _out_shift(piece: Piece, errors: Tensor) -> Tensor:
    """For independent `errors` in the queries' channels. An error e in one score moves out by e * p * (v - out)."""
    shares = (errors.square() @ piece.keys.square().mT).mul_(piece.weights).mul_(piece.weights)
    squares = shares @ piece.values.square() - 2 * piece.out * (shares @ piece.values)
    return squares.add_(piece.out.square() * shares.sum(-1, keepdim=True)).clamp_(min=0).sqrt_()


def _lse_tolerance(piece: Piece) -> Tensor:
    key_norm = (piece.weights @ torch.linalg.vector_norm(piece.keys, dim=-1, keepdim=True))[..., 0]
    tolerance: Tensor = LSE_NOISE + SCORE_NOISE * torch.linalg.vector_norm(piece.queries, dim=-1) * key_norm
    return tolerance
