"""The test that shows a race between kernels."""

import torch


def require_same_bits_under_load(call, hidden):
    """In 10,000 runs of `call(hidden, out)` beside other reads.

    Two steps take turns on one cache and one set of buffers, so a value that is read too early is the other's.
    """
    turns = [hidden.clone(), torch.randn_like(hidden)]
    wanted = [call(one, None) for one in turns]
    outs, differs = hidden.new_empty(50, 2, *hidden.shape), torch.zeros((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for out, one in zip(outs.flatten(0, 1), turns * 50, strict=True):
            call(one, out)
        differs |= (outs != torch.stack(wanted)).any()
    others, beside = torch.zeros(2, 1 << 28, dtype=torch.int32, device="cuda"), torch.cuda.Stream()

    for _ in range(100):
        graph.replay()
        with torch.cuda.stream(beside):
            for _ in range(8):
                others[0].copy_(others[1])

    torch.cuda.synchronize()
    assert not differs and not torch.equal(*wanted)
