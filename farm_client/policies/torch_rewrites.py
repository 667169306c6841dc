"""Formulas for the torch functions whose translations to ONNX overflow, are wrong on an axis, or fail."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import softplus

_LN2 = math.log(2)


def _log_sigmoid(input: Any) -> Any:
    return -softplus(-input)


def _logaddexp(input: Any, other: Any) -> Any:
    gap = torch.where(input == other, 0, (input - other).abs())  # two infinities would give NaN
    return torch.maximum(input, other) + softplus(-gap)


def _logsumexp(input: Any, dim: Any, keepdim: bool = False) -> Any:
    top = input.amax(dim, keepdim=True)
    top = torch.where(top.isinf(), 0, top)
    total = (input - top).exp().sum(dim, keepdim=True).log() + top
    return total if keepdim else total.squeeze(dim)


def _binary_cross_entropy(input: Any, target: Any, **options: Any) -> Any:
    """As a Bernoulli distribution calls it, for its entropy and its log-probabilities."""
    if [value for value in options.values() if value is not None] != ["none"]:
        return torch.nn.functional.binary_cross_entropy_with_logits(input, target, **options)
    return (1 - target) * input + softplus(-input)


def _atan2(input: Any, other: Any) -> Any:
    below, left = (torch.where(one == 0, 1 / one, one) < 0 for one in (input, other))  # -0.0 counts too
    angle = torch.where(input == 0, 0, torch.atan(input.abs() / other.abs()))
    angle = torch.where(left, torch.pi - angle, angle)
    return torch.where(below, -angle, angle)


def _squeeze(input: Any, dim: Any = None) -> Any:
    if type(dim) is int and input.dim() and input.shape[dim] != 1:
        return input
    return input.squeeze() if dim is None else input.squeeze(dim)


REWRITES: dict[str, Callable[..., Any]] = {
    "log_sigmoid": _log_sigmoid,
    "logaddexp": _logaddexp,
    "logaddexp2": lambda input, other: _logaddexp(input * _LN2, other * _LN2) / _LN2,
    "logsumexp": _logsumexp,
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "atan2": _atan2,
    "arctan2": _atan2,
    "squeeze": _squeeze,
}
