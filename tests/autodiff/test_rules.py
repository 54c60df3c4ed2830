"""Each rule, against PyTorch in FP64."""

import gradient_cases as cases
import numpy as np
import pytest
import torch

import tilework as tw

GROUPS = [
    "ELEMENTWISE",
    "VIEWS",
    "WRITES",
    "REDUCTIONS",
    "PRODUCTS",
    "LAYERS",
    "LONG_ROWS",
    "SPELLED",
]


def places_of_floats(case):
    return tuple(i for i, x in enumerate(case.inputs) if x.dtype == np.float32)


def waves(shape, like):
    """Weights for a result's elements, from which a misplaced gradient would show."""
    values = np.cos(np.arange(np.prod(shape)) * 1.7).reshape(shape).astype(np.float32)
    return (
        tw.asarray(values, device=like.device)
        if isinstance(like, tw.Tensor)
        else torch.tensor(values)
    )


def weighed(y):
    """The square makes each second order depend on the rule's result."""
    return (y * waves(y.shape, y) + y * y / 8).sum()


def our_gradients(case, order, device):
    places = places_of_floats(case)
    gradients = tw.grad(lambda *x: weighed(case.ours(*x)), places)
    if order == 2:
        first = gradients
        gradients = tw.grad(
            lambda *x: sum((g * waves(g.shape, g)).sum() for g in first(*x)), places
        )
    return gradients(*(tw.asarray(x, device=device) for x in case.inputs))


def their_gradients(case, order):
    inputs = [torch.tensor(x) for x in case.inputs]
    inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    subjects = [x for x in inputs if x.requires_grad]
    total = weighed(case.theirs(*inputs))
    for _ in range(order):
        gradients = torch.autograd.grad(total, subjects, create_graph=True, materialize_grads=True)
        total = sum((g * waves(g.shape, g)).sum() for g in gradients)
    return [g.detach().numpy() for g in gradients]


def faults(group, order, device=None):
    chosen = {name: x for name, x in group.items() if order == 1 or x.has_second_order}
    found = []
    for name, case in chosen.items():
        pairs = zip(our_gradients(case, order, device), their_gradients(case, order), strict=True)
        for ours, theirs in pairs:
            assert ours.type == (theirs.shape, tw.float32)
            scale = 1e-5 * max(1, np.median(abs(theirs)))
            if not np.allclose(ours.numpy(), theirs, rtol=2e-4, atol=scale):
                found.append(f"{name}: {ours.numpy()} is not {theirs}")
    return found


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("group", GROUPS)
def test_gradients_are_pytorchs(group, order):
    assert not (found := faults(getattr(cases, group), order)), "\n".join(found)
