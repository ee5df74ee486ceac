"""Tensor ops against NumPy and PyTorch, on what Apple's tests leave out."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from op_calls import call, noise, predict
from torch.testing import assert_close

from ckpt_run.running.devices import works
from coreml_run.errors import RunError

UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
BOUND = st.none() | st.integers(-7, 7)
SLICE = st.builds(slice, BOUND, BOUND, st.sampled_from([-3, -1, 1, 2]))


@settings(deadline=None, derandomize=True, database=None)
@given(st.tuples(*[SLICE | st.integers(-4, 3)] * 3))
def test_slices_are_read_and_replaced_as_in_numpy(index):
    x = noise(4, 5, 6)
    parts = [part if isinstance(part, slice) else slice(part, 0, 1) for part in index]
    where = {
        "begin": [part.start or 0 for part in parts],
        "end": [part.stop or 0 for part in parts],
        "stride": [part.step for part in parts],
        "begin_mask": [part.start is None for part in parts],
        "end_mask": [part.stop is None for part in parts],
        "squeeze_mask": [isinstance(part, int) for part in index],
    }
    expected = x.numpy().copy()
    read = call("slice_by_index", x=x, **where)
    np.testing.assert_array_equal(read.numpy(), expected[index], strict=True)

    update = noise(*read.shape, seed=1)
    expected[index] = update.numpy()
    np.testing.assert_array_equal(call("slice_update", x=x, update=update, **where), expected)
    assert torch.equal(x, noise(4, 5, 6))


def test_an_update_past_the_end_is_refused_not_broadcast():
    with pytest.raises(ValueError, match=r"update has shape \[1, 2\], its slice \[0, 2\]"):
        call("slice_update", x=noise(4, 2), update=noise(1, 2), begin=[4, 0], end=[5, 2])


@pytest.mark.parametrize("mode", UFUNCS)
def test_scatters_apply_every_repeated_index(mode):
    data = noise(3, 4, 2)
    columns, pairs = torch.tensor([3, 1, 3]), torch.tensor([[2, 1], [0, 3], [2, 1]])
    grid = torch.from_numpy(np.random.default_rng(0).integers(0, 4, (3, 5, 2)))
    rows, _, depths = np.indices(grid.shape)
    for name, arguments, index in [
        ("scatter", {"indices": columns, "axis": -2}, (slice(None), columns.numpy())),
        ("scatter_nd", {"indices": pairs}, tuple(pairs.numpy().T)),
        ("scatter_along_axis", {"indices": grid, "axis": 1}, (rows, grid.numpy(), depths)),
    ]:
        expected = data.numpy().copy()
        updates = noise(*expected[index].shape, seed=1)
        UFUNCS[mode].at(expected, index, updates.numpy())
        actual = call(name, data=data, updates=updates, mode=mode, **arguments)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_a_negative_index_counts_from_the_end_only_before_ios_17():
    arguments = {"x": torch.tensor([10, 20, 30]), "indices": torch.tensor([-1, 0])}
    assert call("gather", 16, **arguments).tolist() == [30, 10]
    with pytest.raises(ValueError, match="index -1 is out of bounds"):
        call("gather", 17, **arguments)


def test_an_index_past_a_table_names_the_op():
    with pytest.raises(RunError, match=r"gather 'embed'.* index 3 is out of bounds .* size 3"):
        predict(
            lambda mb, ids: mb.gather(x=np.eye(3, dtype=np.float32), indices=ids, name="embed"),
            opset=16,
            ids=np.array([0, 3], np.int32),
        )


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_the_last_update_of_a_repeated_index_stays(device):
    if not works(device):
        pytest.skip(f"needs {device}")
    indices, updates = torch.arange(3000, device=device) % 3, noise(2, 3000).to(device)
    data = torch.zeros(2, 3, device=device)
    updates.requires_grad_()
    found = call("scatter", data=data, indices=indices, updates=updates, axis=1, mode="update")
    assert torch.equal(found, updates[:, -3:])
    found.sum().backward()
    assert updates.grad.tolist() == [[0] * 2997 + [1] * 3] * 2


def test_a_scatter_drops_updates_out_of_bounds_unless_it_validates():
    arguments = {"data": torch.zeros(2, 2), "updates": torch.tensor([1.0, 2.0, 3.0])}
    arguments["indices"] = torch.tensor([[0, 2], [1, 1], [-1, 0]])
    assert call("scatter_nd", **arguments).tolist() == [[0, 0], [0, 2]]
    with pytest.raises(ValueError, match="out of bounds"):
        call("scatter_nd", validate_indices=True, **arguments)


def test_a_zero_in_a_shape_may_change_the_rank_only_from_ios_17():
    assert call("reshape", 17, x=noise(2, 50), shape=[1, 0, -1, 0]).shape == (1, 1, 2, 50)
    with pytest.raises(ValueError, match="before iOS 17"):
        call("reshape", 16, x=noise(2, 50), shape=[1, 0, -1, 0])


@pytest.mark.parametrize("additive", [False, True])
def test_a_query_that_sees_no_key_gives_nan(additive):
    query, key, value = (noise(1, 2, 3, 4, seed=seed) for seed in range(3))
    allowed = torch.ones(3, 3, dtype=torch.bool).tril(-1)
    bias = torch.zeros(3, 3).masked_fill(~allowed, -math.inf)
    expected = torch.softmax(query @ key.mT / 2 + bias, -1) @ value
    mask = bias if additive else allowed
    actual = call("scaled_dot_product_attention", query=query, key=key, value=value, attn_mask=mask)
    assert actual[:, :, 0].isnan().all()
    assert_close(actual, expected, equal_nan=True)


def test_integers_keep_all_their_digits():
    x, y = np.array([2**30 + 3, -7], np.int32), np.array([1, 2], np.int32)
    results = predict(
        lambda mb, **xy: [
            mb.real_div(**xy),
            mb.floor_div(**xy),
            mb.mod(**xy),
            mb.matmul(**xy, transpose_y=True),
        ],
        x=x[None],
        y=y[None],
    )
    expected = [[2**30 + 3, -3], [2**30 + 3, -4], [0, 1], [2**30 - 11]]
    assert [result[0].tolist() for result in results] == expected


def test_a_list_grows_and_its_earlier_versions_stay_as_they_were():
    def build(mb, x):
        first = mb.list_write(ls=mb.make_list(init_length=1, elem_shape=(2,)), index=0, value=x)
        second = mb.list_write(ls=first, index=2, value=mb.add(x=x, y=x))
        lengths = mb.stack(values=[mb.list_length(ls=first), mb.list_length(ls=second)], axis=0)
        return mb.list_gather(ls=second, indices=[2, 1, 0]), lengths

    items, lengths = predict(build, x=np.array([1, 2], np.float32))
    assert items.tolist() == [[2, 4], [0, 0], [1, 2]]
    assert lengths.tolist() == [1, 3]


def test_a_fixed_list_refuses_to_grow():
    fixed = call("make_list", elem_shape=(2,), init_length=2, dynamic_length=False)
    assert call("list_length", ls=fixed) == 2
    with pytest.raises(ValueError, match="index 2 is outside a list of length 2"):
        call("list_write", ls=fixed, index=torch.tensor(2), value=noise(2))


@pytest.mark.parametrize(
    ("name", "parameters", "mean", "deviation"),
    [
        ("random_normal", {"mean": 2.0, "stddev": 3.0}, 2, 3),
        ("random_uniform", {"low": 1.0, "high": 7.0}, 4, math.sqrt(3)),
        ("random_bernoulli", {"prob": 0.1}, 0.1, 0.3),
    ],
)
def test_random_ops_follow_their_distribution_and_seed(name, parameters, mean, deviation):
    def draw(seed):
        return call(name, shape=[40_000], seed=seed, **parameters)

    assert draw(1).mean() == pytest.approx(mean, abs=0.02 * deviation)
    assert draw(1).std() == pytest.approx(deviation, rel=0.02)
    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert not torch.equal(draw(-1), draw(-1))


def test_gru_with_reset_after_is_pytorchs():
    torch.manual_seed(0)
    reference = torch.nn.GRU(3, 4).requires_grad_(False)
    x, h = noise(5, 2, 3), noise(2, 4, seed=1)
    names = "weight_ih", "weight_hh", "input_bias", "bias"
    weights = {
        name: value.unflatten(0, (3, 4))[[0, 2, 1]].flatten(0, 1)
        for name, value in zip(names, reference.parameters(), strict=True)
    }
    actual, _ = call("gru", x=x, initial_h=h, output_sequence=True, reset_after=True, **weights)
    assert_close(actual, reference(x, h[None])[0])


def test_damaged_compressed_constants_are_named():
    ones = torch.ones(3, dtype=torch.int32)
    with pytest.raises(ValueError, match="marks 3 values, but there are 2"):
        call("constexpr_sparse_to_dense", nonzero_data=noise(2), mask=ones)
    with pytest.raises(ValueError, match="3 bytes do not hold 7 values of 4 bits"):
        call("constexpr_lut_to_dense", indices=ones, lut=noise(16), shape=[7])
    with pytest.raises(ValueError, match=r"shape \[3\] does not divide into \[2\] blocks"):
        call("constexpr_blockwise_shift_scale", data=ones, scale=noise(2))


def test_an_unknown_mode_is_refused_with_the_choices():
    with pytest.raises(ValueError, match="mode is 'wrap'; expected one of constant, reflect"):
        call("pad", x=noise(3), pad=[1, 1], mode="wrap")


def test_logic_and_ceil_match_numpy():
    x, y = np.array([-1.5, -0.5, 0.5, 2.0], np.float32), np.array([-1, 1, -1, 1], np.float32)

    def build(mb, x, y):
        p, q = mb.greater(x=x, y=0.0), mb.greater(x=y, y=0.0)
        binary = [op(x=p, y=q) for op in (mb.logical_and, mb.logical_or, mb.logical_xor)]
        return [*binary, mb.logical_not(x=p), mb.ceil(x=x)]

    p, q = x > 0, y > 0
    np.testing.assert_array_equal(predict(build, x=x, y=y), [p & q, p | q, p ^ q, ~p, np.ceil(x)])
