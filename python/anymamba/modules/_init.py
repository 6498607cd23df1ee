"""What the Mamba mixers' parameters start as."""

import math

import torch
from torch import Tensor, nn
from torch.types import Device


def draw_dt_bias(size: int, low: float, high: float, floor: float, device: Device) -> Tensor:
    """Float32 biases whose softplus is log-uniform in ``[low, high]``, and at least ``floor``."""
    log_dt = torch.empty(size, device=device, dtype=torch.float32)
    dt = log_dt.uniform_(math.log(low), math.log(high)).exp().clamp(min=floor)
    # log(exp(dt) - 1), in a form that cannot overflow.
    return dt + torch.log(-torch.expm1(-dt))


def undecayed(value: Tensor) -> nn.Parameter:
    """A parameter with the mark that training scripts read to spare it weight decay."""
    parameter = nn.Parameter(value)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]
    return parameter
