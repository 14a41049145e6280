"""A rearranged program computes what the plain one does, on a CPU's rules and on a GPU's."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

from whiteout_jax.programs.layouts import rearranged
from whiteout_jax.programs.traces import equations

FITS = 7


def assert_same(function, *arrays, on_cpu):
    jaxpr = jax.make_jaxpr(function)(*arrays)
    expected = jax.tree.leaves(jax.jit(function)(*arrays))
    for got, want in zip(jax.jit(rearranged(jaxpr, on_cpu))(*arrays), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5)


def random_product(rng):
    """Two arrays with their axes in any order, and the dimension numbers that multiply them."""
    sizes = [1, 2, 3, 9, 12]
    batch, summed = (rng.choice(sizes, rng.integers(3)).tolist() for _ in range(2))
    arrays, positions = [], []
    for _ in range(2):
        shape = [*batch, *summed, *rng.choice(sizes, rng.choice([0, 1, 1, 2])).tolist()]
        order = rng.permutation(len(shape))
        arrays.append(rng.normal(size=[shape[axis] for axis in order]).astype("f"))
        positions.append(np.argsort(order).tolist())
    batch_axes = [place[: len(batch)] for place in positions]
    summed_axes = [place[len(batch) : len(batch) + len(summed)] for place in positions]
    return arrays, (summed_axes, batch_axes)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_any_product_is_unchanged(on_cpu, rng):
    cases = [random_product(rng) for _ in range(40)]
    padded = rng.normal(size=(FITS, 20, 6)).astype("f"), rng.normal(size=(6, 60)).astype("f")
    cases.append((padded, (([2], [0]), ([], []))))

    def products(*arrays):
        pairs = zip(arrays[::2], arrays[1::2], cases, strict=True)
        return [lax.dot_general(a, b, numbers) for a, b, (_, numbers) in pairs]

    assert_same(products, *(array for arrays, _ in cases for array in arrays), on_cpu=on_cpu)


def train(kernel, head, x, batches):
    """Flax's layout, in each kind of loop and branch, with operations that have no rule."""

    def loss(weights, x):
        kernel, head = weights
        hidden = jax.nn.relu(x @ kernel + jnp.sqrt((kernel**2).sum(0)) * x[:, :1])
        hidden = lax.cond(x[0, 0] > 0, jnp.tanh, lambda h: jnp.cumsum(h, 1) / 9, hidden)
        return jax.nn.logsumexp(hidden @ head, 1).mean()

    def step(weights, x):
        gradients = jax.grad(loss)(weights, x)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients), gradients[0]

    weights, gradients = lax.scan(step, (kernel, head), batches)
    _, weights = lax.while_loop(
        lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, step(carry[1], x)[0]), (0, weights)
    )
    return weights, gradients, (x @ weights[0]).argmax(1)


def fits_of(rng, inputs, units, rows):
    shapes = [(FITS, inputs, units), (FITS, units, 3), (rows, inputs), (FITS, rows, inputs)]
    return jax.vmap(train, (0, 0, None, None)), [rng.normal(size=s).astype("f") for s in shapes]


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("sizes", [(10, 12, 11), (FITS, FITS, FITS)])
def test_training_is_unchanged_even_where_all_sizes_are_equal(on_cpu, sizes, rng):
    function, arrays = fits_of(rng, *sizes)
    assert_same(function, *arrays, on_cpu=on_cpu)


def test_a_loop_holds_kernels_as_units_by_inputs_and_examples_innermost(rng):
    function, arrays = fits_of(rng, 10, 12, 11)
    program = jax.make_jaxpr(rearranged(jax.make_jaxpr(function)(*arrays), True))(*arrays)
    loop = next(equation for equation in program.eqns if equation.primitive.name == "while")
    assert (FITS, 12, 10) in [variable.aval.shape for variable in loop.outvars]
    body = equations(loop.params["body_jaxpr"])
    first_product = next(equation for equation in body if equation.primitive.name == "dot_general")
    assert first_product.outvars[0].aval.shape == (FITS, 12, 11)


def test_infinities_other_types_and_long_chains_pass_through():
    def function(a, b, counts):
        chain = jnp.zeros(a.shape)
        for _ in range(500):
            chain = chain + 1
        return (2 * a) @ b, counts @ counts.mT, (a.astype("bfloat16") @ b).astype("f"), chain

    a = np.full((2, 9, 9), np.inf, "f")
    assert_same(function, a, np.ones_like(a), np.arange(12).reshape(2, 2, 3), on_cpu=True)


@pytest.mark.parametrize(
    ("window", "strides"), [((2, 2), (2, 2)), ((3, 1), (3, 1)), ((3, 3), (2, 2))]
)
def test_pooling_is_unchanged_with_ties_and_cells_left_over(window, strides, rng):
    def pool_and_gradient(maps):
        pooled, pullback = jax.vjp(lambda maps: nnx.max_pool(maps, window, strides), maps)
        return nnx.max_pool(maps, window, strides), pullback(pooled + 1)

    maps = rng.integers(3, size=(2, 7, 8, 3)).astype("f")
    assert_same(pool_and_gradient, maps, on_cpu=True)


def test_sums_over_any_axes_are_unchanged(rng):
    def sums(array):
        subsets = [axes for n in range(5) for axes in itertools.combinations(range(4), n)]
        return [a.sum(axes) for a in (array, array.transpose(2, 0, 3, 1)) for axes in subsets]

    assert_same(sums, rng.uniform(size=(3, 33, 2, 9)).astype("f"), on_cpu=True)


def test_a_loop_that_each_fit_ends_by_itself_is_unchanged(rng):
    """The carried vectors of 8 fits have the shape of a kernel, which loops hold transposed."""

    def solve(tolerance, u, kernel):
        def iterate(carry):
            new = jnp.tanh(0.5 * carry[0] + u @ kernel)
            return new, jnp.abs(new - carry[0]).max()

        return lax.while_loop(lambda carry: carry[1] > tolerance, iterate, (jnp.zeros(8), 9.0))[0]

    arrays = 0.5 ** np.arange(8, dtype="f"), rng.normal(size=8), 0.1 * rng.normal(size=(8, 8))
    assert_same(jax.vmap(solve, (0, None, None)), *map(jnp.float32, arrays), on_cpu=True)


def test_references_literals_and_empty_arrays_are_unchanged():
    def function(a):
        total = jax.new_ref(a)

        def add(_, __):
            total[...] += a

        lax.fori_loop(0, 2, add, None)
        of_literals = jnp.sum(2.0), lax.dot_general(2.0, a, (((), ()), ((), ())))
        return total[...], of_literals, jnp.zeros((0, 40, 8)).sum(1)

    assert_same(function, np.arange(6.0, dtype="f").reshape(2, 3), on_cpu=True)
