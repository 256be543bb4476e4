import numpy as np
from autotune_kit._compare.pairing import pair
from autotune_kit._step.arrays import arranged_like
from autotune_kit._step.schema import Call, Side, StoredTensor, Weight
from hypothesis import given
from hypothesis import strategies as st

BLOCK = [("norm", [8]), ("linear", [16, 8]), ("relu", None), ("linear", [8, 16])]


def side(layers, prefix):
    result = Side("torch", True, 1)
    for position, (family, shape) in enumerate(layers):
        numbers = [len(result.weights)] if shape else []
        if shape:
            result.weights.append(Weight(f"{prefix}{position}", "weight", shape, True, position, 0.0, 1.0))
        values = {"input": StoredTensor([2, 8]), "output": StoredTensor([2, 8])}
        result.calls.append(Call(f"{prefix}{position}", family, family, True, {}, numbers, **values))
    return result


@given(st.integers(1, 12), st.data())
def test_a_layer_left_out_of_one_of_many_equal_blocks_shifts_no_other(blocks, data):
    layers = BLOCK * blocks
    missing = data.draw(st.integers(0, len(layers) - 1))
    found = pair(side(layers[:missing] + layers[missing + 1 :], "port"), side(layers, "reference"))
    assert found.calls == {i: i + (i >= missing) for i in range(len(layers) - 1)}


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.data())
def test_values_are_found_in_any_order_of_axes(shape, data):
    expected = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    seen = expected.transpose(data.draw(st.permutations(range(len(shape))))).reshape(-1)
    assert np.array_equal(arranged_like(expected, seen, 1e-5), seen)
