"""The gated norms."""

from anymamba._arrays import Array, as_rows, attribute, empty_dense, wants_gradient
from anymamba._native import launch


def gated_norm_forward(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    is_rms_norm: bool,
    out: Array | None = None,
) -> Array:
    """The norm of an ``x`` of up to three axes, outside autograd."""
    if out is None:
        out = empty_dense(caller, "x", x)
    launch(
        "norm_forward", caller, x, weight, bias, None, z, out, None,
        eps, group_size, norm_before_gate, is_rms_norm,
    )  # fmt: skip
    return out


def gated_norm_backward(
    caller: str,
    dout: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None,
    eps: float,
    group_size: int | None,
    norm_before_gate: bool,
    is_rms_norm: bool,
    dz: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array | None, Array | None]:
    """``(dx, dweight, dbias, dz)``. Fills a given ``dz``, and ``out`` with the forward result."""
    dx, dweight = empty_dense(caller, "x", x), empty_dense(caller, "weight", weight)
    dbias = None if bias is None else empty_dense(caller, "bias", bias)
    if dz is None and z is not None:
        dz = empty_dense(caller, "z", z)
    launch(
        "norm_backward", caller, x, weight, bias, None, z, dout, dx, dz, dweight, dbias, out,
        eps, group_size, norm_before_gate, is_rms_norm,
    )  # fmt: skip
    return dx, dweight, dbias, dz


def _gated_norm(
    caller: str,
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None,
    eps: float,
    group_size: int | None,
    before: bool,
    is_rms: bool,
) -> Array:
    if attribute(x, "ndim", 0) > 3:
        rows, z = as_rows(caller, x, x=x, z=z)
        out = _gated_norm(caller, rows, weight, bias, z, eps, group_size, before, is_rms)
        return out.reshape(x.shape)
    if wants_gradient(x, weight, bias, z):
        from anymamba._autograd.norm import GatedNorm

        return GatedNorm.apply(caller, x, weight, bias, z, eps, group_size, before, is_rms)
    return gated_norm_forward(caller, x, weight, bias, z, eps, group_size, before, is_rms)


def layernorm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Array:
    """A layer norm over runs of ``group_size`` features, gated by ``silu(z)``.

    Args:
        x, z: ``(..., dim)``, each in any float dtype.
        weight, bias: ``(dim,)``.
        group_size: divides ``dim``; ``None`` means all of it.
        norm_before_gate: ``(norm(x) * weight + bias) * silu(z)`` if true, otherwise
            ``norm(x * silu(z)) * weight + bias``.
        is_rms_norm: divide by the root mean square, and subtract no mean.

    Returns:
        A tensor with the shape and dtype of ``x``.
    """
    return _gated_norm(
        "layernorm_fn", x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm
    )


def rmsnorm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Array:
    """``layernorm_fn`` with ``is_rms_norm``: ``x`` and ``z`` are ``(..., dim)``."""
    return _gated_norm("rmsnorm_fn", x, weight, bias, z, eps, group_size, norm_before_gate, True)
