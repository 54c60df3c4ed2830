"""Optimizers, schedules for their learning rate, and clipping and accumulation of gradients."""

from tilework.optim.algorithms import SGD, Adam, AdamW, RMSprop
from tilework.optim.gradients import Accumulator, clip_grad_norm, clip_grad_value, grad_norm
from tilework.optim.optimizer import Group, Optimizer
from tilework.optim.schedules import Schedule, constant, cosine, linear, step_decay, warmup

__all__ = [
    "SGD",
    "Accumulator",
    "Adam",
    "AdamW",
    "Group",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "clip_grad_norm",
    "clip_grad_value",
    "constant",
    "cosine",
    "grad_norm",
    "linear",
    "step_decay",
    "warmup",
]
