"""The fused layer in float64 NumPy, the textbook way: fold, quantize, convolve, normalise."""

import itertools

import numpy as np


def convolve(x, kernel, geometry):
    """Returns the output, and a function from its gradient to those of x and the kernel."""
    if kernel.ndim == 2:
        return x @ kernel, lambda dy: (dy @ kernel.T, x.T @ dy)
    channels, given = x.shape[-1], kernel.shape
    groups = channels if geometry.depthwise else channels // given[2]
    kernel = kernel.reshape(*given[:2], channels // groups, groups, -1)
    pads, counts = np.reshape(geometry.paddings, (2, 2)), []
    for axis, (stride, rate) in enumerate(zip(geometry.strides, geometry.dilations, strict=True)):
        size, span = x.shape[axis + 1] + pads[axis].sum(), (given[axis] - 1) * rate + 1
        counts.append(-(-size // stride) if geometry.same_padding else (size - span) // stride + 1)
        missing = max((counts[-1] - 1) * stride + span - size, 0)
        pads[axis] += [missing // 2, missing - missing // 2]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)])
    padded = padded.reshape(*padded.shape[:3], groups, -1)
    windows = {
        tap: (
            slice(None),
            *(
                slice(k * d, k * d + (n - 1) * s + 1, s)
                for k, d, n, s in zip(
                    tap, geometry.dilations, counts, geometry.strides, strict=True
                )
            ),
        )
        for tap in itertools.product(*map(range, given[:2]))
    }
    y = sum(np.einsum("nhwgi,igo->nhwgo", padded[at], kernel[tap]) for tap, at in windows.items())

    def backward(dy):
        dy, dx, dk = dy.reshape(y.shape), np.zeros_like(padded), np.zeros_like(kernel)
        for tap, at in windows.items():
            dx[at] += np.einsum("nhwgo,igo->nhwgi", dy, kernel[tap])
            dk[tap] = np.einsum("nhwgo,nhwgi->igo", dy, padded[at])
        dx = dx[:, pads[0, 0] :, pads[1, 0] :][:, : x.shape[1], : x.shape[2]]
        return dx.reshape(x.shape), dk.reshape(given)

    return y.reshape(*y.shape[:3], -1), backward


def fake_quantize(x, grid):
    scale, zero_point, top, active = np.float64(grid.packed)
    if not active:
        return x, np.ones_like(x)
    code = np.rint(x / scale) + zero_point
    return (np.clip(code, 0, top) - zero_point) * scale, (code >= 0) & (code <= top)


def layer(case, cotangent):
    """The output, the batch statistics and the gradients."""
    a = {name: np.float64(array) for name, array in case.arrays().items()}
    source, target = case.grids()
    x, x_passes = fake_quantize(a["x"], source)
    channels = cotangent.shape[-1]
    kernel, bias = a["kernel"].reshape(-1, channels), a.get("bias", np.zeros(channels))
    gamma, beta, mean = a.get("gamma", np.ones(channels)), a.get("beta", 0), a.get("moving_mean", 0)
    deviation = np.sqrt(a["moving_variance"] + 1e-3) if "gamma" in a else 1
    factor = gamma / deviation
    folded_bias = beta + (bias - mean) * factor
    if case.active:
        top, input_scale = 2 ** (case.weight_bits - 1) - 1, float(source.scale)
        scale = np.abs(kernel * factor).max(0) / top
        scale = np.maximum(scale, np.abs(folded_bias) / input_scale / 2**30).clip(1e-12)
        scale = scale if case.per_channel else scale.max()
        codes = np.rint(kernel * factor / scale)
        alive, own = codes.any(0), (np.abs(kernel).max(0) / top).clip(1e-12)
        kernel = np.where(
            alive, codes * scale / np.where(alive, factor, 1), np.rint(kernel / own) * own
        )
        folded_bias = np.rint(folded_bias / (input_scale * scale)) * input_scale * scale
        factor = factor * alive
    z, backward = convolve(x, kernel.reshape(case.kernel_shape), case.convolution)

    axes, statistics = tuple(range(z.ndim - 1)), {}
    linear = z * factor + folded_bias
    if case.batch_norm == "batch":
        mean, deviation = z.mean(axes) + bias, np.sqrt(z.var(axes) + 1e-3)
        statistics = {"mean": mean, "variance": z.var(axes, ddof=1)}
        linear = (z + bias - mean) / deviation * gamma + beta
    normalised = (z + bias - mean) / deviation
    y, passes = fake_quantize(np.clip(linear, *case.bounds), target)

    dy = cotangent * passes * (linear > case.bounds[0] + 1e-12) * (linear < case.bounds[1])
    dz = dy
    if case.batch_norm == "batch":
        dz = dy - dy.mean(axes) - normalised * (dy * normalised).mean(axes)
    dz = dz * gamma / deviation
    dx, dkernel = backward(dz)
    gradients = {"x": dx * x_passes, "kernel": dkernel, "bias": dz.sum(axes)}
    gradients |= {"gamma": (dy * normalised).sum(axes), "beta": dy.sum(axes)}
    return y, statistics, gradients
