import jax
import numpy as np
from flax import nnx

from whiteout_jax.nn import convnets


def test_the_pooling_and_its_gradient_equal_flaxs(rng):
    def ours(maps):
        pools = (convnets._max_pool_2x2, convnets._max_pool_3x3, convnets._average_pool_3x3)
        return [pool(maps) for pool in pools]

    def stock(maps):
        return [
            nnx.max_pool(maps, (2, 2), (2, 2)),
            nnx.max_pool(maps, (3, 3), (2, 2), "SAME"),
            nnx.avg_pool(maps, (3, 3), (2, 2), "SAME"),
        ]

    def with_gradient(pools, maps):
        pooled, pull_back = jax.vjp(pools, maps)
        return pooled + list(pull_back(pooled))

    maps = rng.random((2, 6, 4, 3), np.float32)
    found, expected = jax.jit(lambda m: (with_gradient(ours, m), with_gradient(stock, m)))(maps)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)
