import pytest
import torch

from support import assert_lowered, assert_same, counting


def test_lists_scalars_and_tensors_as_operands():
    def foreach(xs, ys, scale):
        updated = [x.clone() for x in xs]
        torch._foreach_addcdiv_(updated, xs, ys, [0.5, 2.0])
        torch._foreach_lerp_(updated, ys, 0.25)
        return (
            updated,
            torch._foreach_add(xs, ys, alpha=3),
            torch._foreach_mul(xs, scale),
            torch._foreach_sub(xs, [1, 2.5]),
            torch._foreach_pow(0.9, xs),
            torch._foreach_maximum(xs, 0.1),
            torch._foreach_addcmul(xs, xs, ys, [2.0, 3.0]),
            torch._foreach_norm(xs, 1),
            torch.ops.aten._foreach_max(xs),
            torch._foreach_sqrt(ys),
        )

    xs, ys = ([torch.rand(3, 4) + 1, torch.rand(5, dtype=torch.float64) + 1] for _ in range(2))
    assert_lowered(foreach, xs, ys, torch.tensor(1.5))


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.RMSprop, {"centered": True}),
    ],
)
def test_optimizers_step_in_compiled_code(optimizer, settings):
    def train(wrap):
        torch.manual_seed(0)
        parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in ((4, 3), (5,))]
        step = wrap(optimizer(parameters, lr=0.1, foreach=True, **settings).step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    with counting() as change:
        got = train(lambda step: torch.compile(step, backend="disc", options={"fallback": False}))
    assert change.executions >= 3
    assert_same(got, train(lambda step: step))
