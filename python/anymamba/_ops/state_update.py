"""One decode step of the selective recurrence."""

import math

from anymamba._arrays import Array, empty_dense, wants_gradient
from anymamba._native import launch


def update_state(
    caller: str,
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    z: Array | None,
    dt_bias: Array | None,
    dt_softplus: bool,
    dt_min: float = -math.inf,
    dt_max: float = math.inf,
    a_is_log: bool = False,
    state_batch_indices: Array | None = None,
) -> Array:
    """``selective_state_update`` with what spares a module every other kernel of its step.

    The step size is clamped, and with ``a_is_log`` the rate is ``-exp(A)``. Beside a state with
    heads, ``dt``, ``A``, ``D`` and ``dt_bias`` may have one value a head, and the other arguments
    may merge their head or group axis with the next.
    """
    out = empty_dense(caller, "x", x)
    launch(
        "state_update", caller, x, state, dt, A, B, C, D, z, dt_bias, out, dt_softplus,
        dt_min, dt_max, a_is_log, state_batch_indices, None, None, None, None, None,
    )  # fmt: skip
    if wants_gradient(x, state, dt, A, B, C, D, z, dt_bias):
        from anymamba._autograd.guards import refuse_backward

        return refuse_backward(caller, out, x, state, dt, A, B, C, D, z, dt_bias)
    return out


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
) -> Array:
    """Advance ``state`` by one token, in place, and return that token's output.

    ::

        step  = dt + dt_bias, then softplus if asked
        state = exp(step * A) * state + step * x * B
        out   = (sum over dstate of state * C + D * x) * silu(z)

    Each tensor has its own float dtype and any strides. There is no gradient.

    Args:
        state: ``(batch, dim, dstate)`` or ``(batch, nheads, headdim, dstate)``.
        x, dt, z: ``(batch, dim)`` or ``(batch, nheads, headdim)``.
        A: ``(dim, dstate)`` or ``(nheads, headdim, dstate)``.
        B, C: ``(batch, dstate)`` or ``(batch, ngroups, dstate)``.
        D, dt_bias: ``(dim,)`` or ``(nheads, headdim)``.
        state_batch_indices: ``(batch,)`` distinct rows of a larger ``state``. A negative row, or
            one past the end, is padding: its output is 0.

    Returns:
        A new tensor with the shape and dtype of ``x``.
    """
    return update_state(
        "selective_state_update", state, x, dt, A, B, C, D, z, dt_bias, dt_softplus,
        -math.inf, math.inf, False, state_batch_indices,
    )  # fmt: skip
