"""Replays a traced program with each array's axes in the order that suits a chunk of fits.

Flax puts a layer's units innermost. In a small network they are too few to fill a vector, and the
fits' weights must be copied before they can share one matrix product. XLA keeps the order that it
is given, so this replay chooses a better one: weights are held as units x inputs throughout a loop,
each product picks the order of its result, and every other array follows its neighbours.

The results differ only by rounding. An operation with no rule here gets its arrays as they were.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.extend.core as jax_core
import jax.numpy as jnp
from jax import Array, lax

from whiteout_jax.programs import pooling, products
from whiteout_jax.programs.traces import Atom, Jaxpr, body_of, dtype_of, equations, shape_of
from whiteout_jax.programs.values import Order, Value, usual_order

Equation = jax_core.JaxprEqn

_ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "clamp", "convert_element_type", "copy", "cos", "div", "eq",
    "erf", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le",
    "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rsqrt",
    "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin",
    "sqrt", "square", "stop_gradient", "sub", "tanh", "xor",
})  # fmt: skip
_REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
# Each with the name of the parameter that holds its body.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_CONTROL_FLOW = frozenset({"while", "scan", "cond"})
_LARGEST_LONE_KERNEL = 2**16  # A single larger model gains nothing from a transposed copy.
_DEEPEST_WAIT = 100  # Values that wait are computed by recursion, which Python limits.


def rearranged(jaxpr: jax_core.ClosedJaxpr, on_cpu: bool) -> Callable[..., list[Array]]:
    """Like `jaxpr_as_fun`, for a program that maps one function over many fits."""
    if _has_explicit_sharding(jaxpr):  # Its operations name axes by their positions.
        return jax_core.jaxpr_as_fun(jaxpr)
    replay = _Replay(_weight_shapes(jaxpr), on_cpu)

    def program(*arrays: Array) -> list[Array]:
        return [value.array() for value in replay.run(jaxpr, map(Value.of, arrays))]

    return program


def _weight_shapes(jaxpr: Jaxpr) -> set[tuple[int, ...]]:
    """The shapes of the stacks of weights that are first multiplied as inputs x units."""
    activations: set[Atom] = set()  # Whatever is computed from a product is no weight.
    is_flax_kernel: dict[tuple[int, ...], bool] = {}
    for equation in equations(jaxpr):
        variables = [atom for atom in equation.invars if isinstance(atom, jax_core.Var)]
        is_product = equation.primitive.name == "dot_general"
        if is_product or not activations.isdisjoint(variables):
            activations.update(equation.outvars)
        if not is_product:
            continue
        all_summed = equation.params["dimension_numbers"][0]
        for operand, summed in zip(equation.invars, all_summed, strict=True):
            if operand in variables and operand not in activations:
                shape = shape_of(operand)
                is_small = len(shape) > 2 or math.prod(shape) <= _LARGEST_LONE_KERNEL
                is_flax_kernel.setdefault(shape, is_small and summed == (len(shape) - 2,))
    return {shape for shape, is_kernel in is_flax_kernel.items() if is_kernel}


def _bind(equation: Equation, *arrays: Array, **changes: object) -> list[Array]:
    """Applies an equation's operation, as `jaxpr_as_fun` does."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def _factors_of_products(body: Jaxpr) -> set[Atom]:
    factors: set[Atom] = set()
    for equation in reversed(body.eqns):
        name = equation.primitive.name
        if name == "dot_general" or (name == "transpose" and equation.outvars[0] in factors):
            factors.update(atom for atom in equation.invars if isinstance(atom, jax_core.Var))
    return factors


class _Replay:
    def __init__(self, weight_shapes: set[tuple[int, ...]], on_cpu: bool) -> None:
        self._weight_shapes, self._on_cpu = weight_shapes, on_cpu

    def run(self, jaxpr: Jaxpr, arguments: Iterable[Value]) -> list[Value]:
        body = body_of(jaxpr)
        constants = map(Value.of, getattr(jaxpr, "consts", ()))
        known = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))
        factors = _factors_of_products(body) if self._on_cpu else set()

        def read(atom: Atom) -> Value:
            return Value.of(atom.val) if isinstance(atom, jax_core.Literal) else known[atom]

        for equation in body.eqns:
            operands = [read(atom) for atom in equation.invars]
            for operand in operands:
                if operand.depth > _DEEPEST_WAIT:
                    operand.array()
            results = self._apply(equation, operands)
            for variable, result in zip(equation.outvars, results, strict=True):
                # A product needs its factors in memory, so their other readers can use those.
                keep = variable in factors and _is_recomputed(equation, variable)
                known[variable] = _materialized(result) if keep else result
        return [read(atom) for atom in body.outvars]

    def _apply(self, equation: Equation, operands: list[Value]) -> list[Value]:
        name = equation.primitive.name
        if name in _CALLS:
            return self.run(equation.params[_CALLS[name]], operands)
        if name in _CONTROL_FLOW and _can_be_retraced(equation):
            return self._control_flow(equation, operands)
        if name == "shard_map" and _splits_like_a_chunk(equation):
            return self._on_each_device(equation, operands)
        if name == "dot_general":
            return [products.product(equation, operands, self._on_cpu)]
        if name == "transpose":
            return [_transposed(operands[0], equation.params["permutation"])]
        if name == "broadcast_in_dim":
            return [_broadcast(equation, operands[0])]
        if name in _REDUCTIONS:
            return [_reduced(equation, operands[0], self._on_cpu)]
        if self._on_cpu and pooling.is_tiled_max_pool(equation):
            return [Value.of(pooling.apply(equation, *(value.array() for value in operands)))]
        if name in _ELEMENTWISE or (name == "bitcast_convert_type" and _keeps_shape(equation)):
            return [_elementwise(equation, operands)]
        return [Value.of(array) for array in _bind(equation, *(v.array() for v in operands))]

    def _order_in_loops(self, atom: Atom, stacked_axes: int = 0) -> Order:
        """An array that enters or leaves a loop is held in an order that its shape decides.

        So a weight, its gradient and its optimizer's moments all agree.
        """
        order = usual_order(stacked_axes + len(shape_of(atom)))
        if shape_of(atom) not in self._weight_shapes:
            return order
        return (*order[:-2], order[-1], order[-2])

    def _control_flow(self, equation: Equation, operands: list[Value]) -> list[Value]:
        bodies: dict[str, object] = {}
        for key, parameter in equation.params.items():
            if isinstance(parameter, Jaxpr):
                bodies[key] = self._retraced(parameter)
            elif key == "branches":
                bodies[key] = tuple(map(self._retraced, parameter))
        # A scan's body sees one slice of a stacked array, and that slice decides the order.
        inner: Equation | jax_core.Jaxpr = equation
        if equation.primitive.name == "scan":
            inner = body_of(equation.params["jaxpr"])

        def orders(outside: Sequence[Atom], inside: Sequence[Atom]) -> list[Order]:
            pairs = zip(outside, inside, strict=True)
            return [self._order_in_loops(i, len(shape_of(o)) - len(shape_of(i))) for o, i in pairs]

        arrays = map(Value.array, operands, orders(equation.invars, inner.invars))
        results = _bind(equation, *arrays, **bodies)
        return list(map(Value.of, results, orders(equation.outvars, inner.outvars)))

    def _retraced(self, jaxpr: Jaxpr) -> Jaxpr:
        """The body of a loop or a branch, which takes and returns arrays as loops hold them."""
        body = body_of(jaxpr)
        orders_in = [self._order_in_loops(variable) for variable in body.invars]
        orders_out = [self._order_in_loops(atom) for atom in body.outvars]

        def replay(*arrays: Array) -> list[Array]:
            results = self.run(jaxpr, map(Value.of, arrays, orders_in))
            return list(map(Value.array, results, orders_out))

        types = []
        for variable, order in zip(body.invars, orders_in, strict=True):
            shape = tuple(shape_of(variable)[axis] for axis in order)
            types.append(variable.aval.update(shape=shape))
        return jax.make_jaxpr(replay)(*types)

    def _on_each_device(self, equation: Equation, operands: list[Value]) -> list[Value]:
        def replay(*arrays: Array) -> tuple[Array, ...]:
            results = self.run(equation.params["jaxpr"], map(Value.of, arrays))
            return tuple(value.array() for value in results)

        placement = {key: equation.params[key] for key in ("mesh", "in_specs", "out_specs")}
        mapped = jax.shard_map(replay, **placement, check_vma=False)
        return [Value.of(array) for array in mapped(*(value.array() for value in operands))]


def _can_be_retraced(equation: Equation) -> bool:
    """Whether a loop or a branch means the same with its arrays' axes in another order."""
    if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in equation.invars):
        return False
    if equation.primitive.name != "while":
        return True
    # Under `vmap`, a condition may have a value for each fit. It then masks the leading axes.
    (condition,) = body_of(equation.params["cond_jaxpr"]).outvars
    return not shape_of(condition)


def _splits_like_a_chunk(equation: Equation) -> bool:
    return len(equation.params["mesh"].axis_names) == 1 and not equation.params["check_vma"]


def _has_explicit_sharding(jaxpr: Jaxpr) -> bool:
    results = (variable.aval for equation in equations(jaxpr) for variable in equation.outvars)
    shardings = {getattr(result, "sharding", None) for result in results}
    return any(sharding.mesh.explicit_axes for sharding in shardings if sharding is not None)


def _keeps_shape(equation: Equation) -> bool:
    return shape_of(equation.invars[0]) == shape_of(equation.outvars[0])


def _is_recomputed(equation: Equation, result: jax_core.Var) -> bool:
    """Whether XLA would repeat this equation in each loop that reads its result."""
    name = equation.primitive.name
    is_cheap = name in _CALLS or (name in _ELEMENTWISE and name not in ("div", "logistic"))
    return is_cheap and dtype_of(result) == jnp.float32


def _materialized(value: Value) -> Value:
    def compute(order: Order) -> Array:
        return products.materialized(value.array(order))

    return Value(value.shape, compute, value.order, value.depth + 1)


def _elementwise(equation: Equation, operands: list[Value]) -> Value:
    shape = shape_of(equation.outvars[0])

    def compute(order: Order) -> Array:
        arrays = [value.array(order if value.shape else ()) for value in operands]
        return _bind(equation, *arrays)[0]

    if len(shape) < 2:
        return Value(shape, compute, usual_order(len(shape)))
    orders = (value.order for value in operands if value.shape == shape and value.order)
    return Value(shape, compute, next(orders, None), 1 + max(value.depth for value in operands))


def _transposed(value: Value, permutation: Sequence[int]) -> Value:
    """Only the axes' names change, and nothing moves."""
    order = value.order and tuple(permutation.index(axis) for axis in value.order)
    shape = [value.shape[axis] for axis in permutation]
    return Value(
        shape, lambda wanted: value.array([permutation[a] for a in wanted]), order, value.depth + 1
    )


def _broadcast(equation: Equation, value: Value) -> Value:
    shape, targets = shape_of(equation.outvars[0]), equation.params["broadcast_dimensions"]

    def compute(order: Order) -> Array:
        positions = [order.index(target) for target in targets]
        own_order = sorted(range(len(targets)), key=positions.__getitem__)
        sizes = [shape[axis] for axis in order]
        return lax.broadcast_in_dim(value.array(own_order), sizes, sorted(positions))

    return Value(shape, compute, depth=value.depth + 1)


def _reduced(equation: Equation, value: Value, on_cpu: bool) -> Value:
    order, axes = value.order or usual_order(len(value.shape)), equation.params["axes"]
    positions = tuple(sorted(order.index(axis) for axis in axes))
    kept = [axis for axis in order if axis not in axes]
    array = value.array(order)
    if on_cpu and equation.primitive.name == "reduce_sum" and products.sums_rows(array, positions):
        result = products.sum_of_rows(array, positions)
    else:
        result = _bind(equation, array, axes=positions)[0]
    return Value.of(result, tuple(sorted(kept).index(axis) for axis in kept))
