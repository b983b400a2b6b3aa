"""The layer's steps in plain torch: in float32 for its answers, and in 16 bits for a baseline.

Tokens may have any leading axes. No step waits for the GPU, so a graph can capture them.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from ..ops.problem import Tensors
from ..runtime.formats import INDEX, MLA
from ..runtime.reference.codes import dequantized
from ..workloads.models import Deployment
from .layer_problem import EPS, THETA


class TorchLayer:
    def __init__(self, deployment: Deployment, weights: Tensors, dtype: torch.dtype) -> None:
        self._model, self._heads = deployment.model, deployment.heads
        self._weights: dict[str, Tensor] = {}
        for name, weight in weights.items():
            if not name.endswith("_scale_inv"):
                scale = weights.get(f"{name}_scale_inv")
                real = weight if scale is None else dequantized(weight, scale)
                self._weights[name.removesuffix(".weight")] = real.to(dtype)
        kv_b = self._weights["kv_b_proj"].view(self._heads, -1, MLA.latent)
        self._w_uk, self._w_uv = kv_b.split([self._model.qk_nope_head_dim, self._model.v_head_dim], 1)
        self._frequencies = THETA ** -torch.arange(0, MLA.rope, 2, dtype=torch.float64, device=kv_b.device).div(
            MLA.rope
        )
        butterflies = [kv_b.new_tensor([[1, 1], [1, -1]])] * (INDEX.width.bit_length() - 1)
        self._hadamard = functools.reduce(torch.kron, butterflies) * INDEX.width**-0.5

    def _projected(self, x: Tensor, name: str) -> Tensor:
        return x @ self._weights[name].T

    def _normed(self, x: Tensor, name: str) -> Tensor:
        return rms_norm(x, x.shape[-1:], self._weights[name], EPS)

    def _rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` has the shape of x, less its channels."""
        angles = positions[..., None] * self._frequencies
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.complex(angles.cos().float(), angles.sin().float())
        return torch.view_as_real(turned).flatten(-2).to(x.dtype)

    def keys(self, x: Tensor, positions: Tensor) -> Tensor:
        """The rows that the tokens add to the cache."""
        latent, k_rope = self._projected(x, "kv_a_proj_with_mqa").split([MLA.latent, MLA.rope], -1)
        return torch.cat([self._normed(latent, "kv_a_layernorm"), self._rotated(k_rope, positions)], -1)

    def q_a(self, x: Tensor) -> Tensor:
        """What all queries are projected from."""
        return self._normed(self._projected(x, "q_a_proj"), "q_a_layernorm") if self._model.q_lora_rank else x

    def queries(self, q_a: Tensor, positions: Tensor) -> Tensor:
        """[..., heads, 576], in the latent space."""
        q = self._projected(q_a, "q_b_proj" if self._model.q_lora_rank else "q_proj")
        q_nope, q_rope = q.unflatten(-1, (self._heads, -1)).split([self._model.qk_nope_head_dim, MLA.rope], -1)
        absorbed = torch.einsum("...hp,hpc->...hc", q_nope, self._w_uk)
        return torch.cat([absorbed, self._rotated(q_rope, positions[..., None])], -1)

    def attended(self, queries: Tensor, keys: Tensor, unseen: Tensor) -> Tensor:
        """`keys` is [L, 576], or [..., L, 576] where each token has its own. `unseen` is [..., L]."""
        scores = queries @ keys.mT * (self._model.qk_nope_head_dim + MLA.rope) ** -0.5
        shares: Tensor = scores.masked_fill_(unseen[..., None, :], -torch.inf).softmax(-1)
        return shares @ keys[..., : MLA.latent]

    def outputs(self, attended: Tensor) -> Tensor:
        return self._projected(torch.einsum("...hc,hvc->...hv", attended, self._w_uv).flatten(-2), "o_proj")

    def _mixed(self, x: Tensor, positions: Tensor) -> Tensor:
        mixed: Tensor = (
            torch.cat([self._rotated(x[..., : MLA.rope], positions), x[..., MLA.rope :]], -1) @ self._hadamard
        )
        return mixed

    def index_keys(self, x: Tensor, positions: Tensor) -> Tensor:
        weight, bias = self._weights["indexer.k_norm"], self._weights["indexer.k_norm.bias"]
        return self._mixed(layer_norm(self._projected(x, "indexer.wk"), [INDEX.width], weight, bias, EPS), positions)

    def index_queries(self, x: Tensor, q_a: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """With each head's weight, less a factor that changes no pick."""
        q = self._projected(q_a, "indexer.wq_b").unflatten(-1, (-1, INDEX.width))
        return self._mixed(q, positions[..., None]), self._projected(x, "indexer.weights_proj")


def index_scores(queries: Tensor, head_weights: Tensor, keys: Tensor) -> Tensor:
    """[..., T, heads, 128], [..., T, heads] and [..., L, 128] give [..., T, L]."""
    products: Tensor = (queries.flatten(-3, -2) @ keys.mT).relu_().unflatten(-2, queries.shape[-3:-1])
    return (head_weights[..., None, :] @ products).squeeze(-2)
