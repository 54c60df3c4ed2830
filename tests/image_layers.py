"""PyTorch's functions, and those that it lacks or names otherwise, as `tw.nn` has them."""

from itertools import product
from types import SimpleNamespace

import torch
from torch.nn import functional


def deform_by_sampling(x, offset, weight, bias, stride, padding, dilation, mask):
    """torchvision's definition, a tap at a time."""
    (batch, channels, *sizes), window, space = x.shape, weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(batch, -1, *window, 2, *space)
    mask, groups = mask.reshape(batch, -1, *window, 1, *space), channels // weight.shape[1]
    regular = torch.stack(torch.meshgrid(*map(torch.arange, space), indexing="ij")) * stride
    total = bias[:, None, None]
    for i, j in product(*map(range, window)):
        places = offset[:, :, i, j] + regular - padding
        places = places.movedim(2, -1) + torch.tensor([i, j]) * dilation
        grid = (2 * places / (torch.tensor(sizes) - 1) - 1).flip(-1).flatten(0, 1)
        parts = x.reshape(len(grid), -1, *sizes)
        taps = functional.grid_sample(parts, grid, align_corners=True)
        taps = (taps * mask[:, :, i, j].flatten(0, 1)).reshape(batch, channels, *space)
        total = total + functional.conv2d(taps, weight[:, :, i, j, None, None], groups=groups)
    return total


TORCH = SimpleNamespace(**vars(functional), deform_conv2d=deform_by_sampling)
TORCH.cross = lambda a, b, axis: torch.linalg.cross(a, b, dim=axis)
