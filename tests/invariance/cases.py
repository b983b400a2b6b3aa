"""The same rows in many batches, on any device. Each check gives the batches in which some row's bits changed."""

import torch

from autotune.measure.gate import bits, same_bits
from autotune.ops import operation
from autotune.ops.mla_decode.inputs import inputs_with
from autotune.ops.problem import problem

OPS = ("qkv_a_gemm", "fp8_block_gemm", "mla_gen_pre", "mla_gen_post", "mla_decode")
BY_ROW = ("x", "x_scale", "q_nope", "attn")


def shape_of(op, **given):
    return operation(op).checked_shape(given, op)


def _mirror(tensor, axis, sign=False):
    """Makes the far half of an axis the near half backwards, and with `sign` its negative."""
    integers, half = bits(tensor).movedim(axis, -1), tensor.shape[axis] // 2
    integers[..., -half:] = integers[..., :half].flip(-1) ^ (torch.iinfo(integers.dtype).min if sign else 0)


def cancelling_inputs(op, shape, device):
    """Every other row's terms cancel, so its outputs are only rounding, which 16 bits would hide in any other sum."""
    inputs = problem(op).inputs(shape, device)
    for name, tensor in inputs.items():
        if name in BY_ROW:
            _mirror(tensor[::2], -1)
        else:
            _mirror(tensor, 1, sign=name != "weight_scale")
    return inputs


def changed_products(function, op, shape, device, sizes):
    """Batches of those sizes draw the shape's rows at random, with repeats."""
    torch.manual_seed(0)
    inputs = cancelling_inputs(op, shape, device)

    def on(rows):
        picked = {name: bits(inputs[name])[rows].view(inputs[name].dtype) for name in BY_ROW if name in inputs}
        return function(**{**inputs, **picked})

    count = shape.get("m") or shape["tokens"]
    alone = torch.cat([on([row]) for row in range(count)])
    batches = {size: torch.randint(count, (size,), device=device) for size in sizes}
    return [size for size, rows in batches.items() if not same_bits(on(rows), alone[rows])]


def changed_decodes(function, shape, device, lengths, sizes):
    """`shape` has the most tokens and the highest bound. Alone, a sequence has the least bound and table it can."""
    torch.manual_seed(0)
    inputs = inputs_with(shape, device, lengths)

    def on(sequences, tokens, bound):
        table = inputs["block_table"][sequences, : bound and -(-bound // shape["page_size"])]
        own = {"q": inputs["q"][sequences, -tokens:], "block_table": table, "seq_lens": inputs["seq_lens"][sequences]}
        return function(**{**inputs, **own, "max_seq_len": bound})

    changed, q_len = [], shape["q_len"]
    alone = [on([sequence], q_len, max(length, 1)) for sequence, length in enumerate(lengths)]
    alone = [torch.cat(parts) for parts in zip(*alone, strict=True)]
    for size in sizes:
        sequences = torch.randperm(max(size, len(lengths)), device=device)[:size] % len(lengths)
        for tokens, bound in [(q_len, None), *((tokens, max(lengths)) for tokens in range(1, q_len + 1))]:
            results = zip(on(sequences, tokens, bound), alone, strict=True)
            if not all(same_bits(result, own[sequences, -tokens:]) for result, own in results):
                changed.append((size, tokens, bound))
    return changed
