import torch

from autotune.runtime.library import register


def test_two_copies_of_a_package_keep_their_own_operators():
    first, second = (register("fill", "(Tensor(a!) out)", lambda out, v=value: out.fill_(v)) for value in (1, 2))
    out = torch.zeros(2)
    first(out[:1])
    second(out[1:])
    assert out.tolist() == [1, 2]
