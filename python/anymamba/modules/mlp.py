"""The feed-forward layer of hybrid models."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from anymamba.modules._linear import project, project_swiglu


class GatedMLP(nn.Module):
    """``fc2(value * activation(gate))``, where value and gate are the halves of ``fc1(x)``.

    The hidden size defaults to 8/3 of the input's, and is rounded up to ``multiple_of``.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = 8 * in_features // 3 if hidden_features is None else hidden_features
        hidden = math.ceil(hidden / multiple_of) * multiple_of
        out_features = in_features if out_features is None else out_features
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, out_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """From ``(..., in_features)`` to ``(..., out_features)``."""
        if self.activation is F.silu:
            return project(self.fc2, project_swiglu(self.fc1, x))
        value, gate = project(self.fc1, x).chunk(2, dim=-1)
        return project(self.fc2, value * self.activation(gate))
