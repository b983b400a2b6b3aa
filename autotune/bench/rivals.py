"""Gets a peer ready to race, in the GPU process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..measure.gate import relative_error
from ..ops.problem import Expected, Tensors
from ..process import in_one_line
from . import MOST_PEER_ERROR, PeerResult
from .peers import Peer, PeerCall


def error_of(result: Tensor, answer: Expected) -> float:
    """In the relative L2 norm. For lists of indices, which peers give in any order, the share that is missing."""
    result = answer.meant(result.reshape(answer.value.shape))
    if result.is_floating_point():
        return relative_error(result, answer.value)
    given = result.to(answer.value.dtype).sort().values
    places = torch.searchsorted(given, answer.value).clamp_(max=given.shape[-1] - 1)
    return float((given.gather(-1, places) != answer.value).float().mean())


def enter(peer: Peer, sets: Sequence[Tensors], answer: Expected) -> tuple[PeerResult, list[PeerCall]]:
    """Its planned call for each set, or none if it cannot be timed. `answer` is the first set's main output."""
    if reason := peer.missing():
        advice = f"install {peer.package} in an environment apart from your server's, as it may replace torch"
        return PeerResult(peer.name, "missing", f"{reason}; {advice}"), []
    calls = []
    try:
        for tensors in sets:
            if (call := peer.prepare(**tensors)) is None:
                return PeerResult(peer.name, "declined", "it does not serve this call"), []
            call()  # may still plan or compile, which a capture must not see
            calls.append(call)
        error = error_of(calls[0](), answer)
    except Exception as failure:  # another library's code can raise anything
        return PeerResult(peer.name, "failed", in_one_line(failure)), []
    if not error <= MOST_PEER_ERROR:
        return PeerResult(peer.name, "wrong", f"its relative error is {error:.2g}"), []
    return PeerResult(peer.name, "timed", error=error), calls
