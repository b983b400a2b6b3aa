"""Every public function inside torch.compile(fullgraph=True)."""

import pytest
import torch

from tests.ops.examples import agree, both_examples, junk_of, larger, on_every_operation
from tests.tensors import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@on_every_operation
def test_a_graph_gives_the_bits_of_eager_calls(kernels, op, dynamic, device):
    """It holds two calls, of which one is given its outputs and one has each flag turned.

    A dynamic one serves another batch too.
    """
    torch.compiler.reset()
    function, backend = getattr(kernels, op), "aot_eager" if dynamic else "eager"
    compiled = torch.compile(
        lambda calls: [function(**keywords) for keywords in calls], fullgraph=True, dynamic=dynamic, backend=backend
    )
    for more, stance in [(7, "default"), (9, "fail_on_recompile")][: 1 + dynamic]:
        plain, full = both_examples(op, **larger(op, more))
        examples = plain, full.changed({name: not flag for name, flag in full.arguments.items() if type(flag) is bool})
        calls = [one.copy(device) for one in examples]
        calls[dynamic] = calls[dynamic].without_outputs()
        next(iter(calls[0].tensors.values())).requires_grad_()

        with torch.compiler.set_stance(stance):
            returned = compiled([one.keywords for one in calls])

        for one, call, results in zip(examples, calls, returned, strict=True):
            junk = {name: mask.to(device) for name, mask in junk_of(one.copy().run(function)).items()}
            assert agree(found := call.outcome(results), one.copy(device).run(function), junk)
            assert not any(tensor.requires_grad for tensor in found.values())
