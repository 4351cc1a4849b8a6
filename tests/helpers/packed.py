"""Seeded models with weights that are quantised in blocks."""

import numpy as np

from tests.helpers.microsoft import Model, floats, integers


def n_bits_weights(n, k, bits=4, block=32, zeros=None, name="w"):
    """The operands of a MatMulNBits, and the text that names them. `zeros` is None, "packed" or "floats"."""
    blocks, rng = -(-k // block), np.random.default_rng([n, k, *name.encode()])
    weights = {
        name: rng.integers(0, 256, (n, blocks, block * bits // 8), np.uint8),
        f"{name}_scales": (rng.uniform(0.5, 2, n * blocks) * rng.choice([-1, 1], n * blocks) / 2**bits).astype("f4"),
    }
    if zeros == "packed":
        weights[f"{name}_zeros"] = integers(0, 256, n, -(-blocks * bits // 8), dtype=np.uint8)
    elif zeros:
        weights[f"{name}_zeros"] = floats(n, blocks) + 2 ** (bits - 1)
    return f"@MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}>(x, {', '.join(weights)})", weights


def n_bits_layer(rows, n, k, **options):
    """A layer with a bias, a residual and an activation. `rows` lists its sizes, of which the first is the largest."""
    node, weights = n_bits_weights(n, k, **options)
    return Model(
        f"t = {node}; u = Add(t, bias); v = Add(u, residual); y = LeakyRelu(v)",
        dict(x=("m", k), residual=("m", n)),
        weights | dict(bias=(n,)),
        tuple(dict(m=m) for m in rows),
    )
