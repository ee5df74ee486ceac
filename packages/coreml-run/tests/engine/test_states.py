"""States: persistence, and in-place updates that no other value can notice."""

import numpy as np
import pytest
import torch
from run_packages import build, half, language_model, mb, state

from coreml_run import InputError, Model, token_layout


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlpackage"


def accumulate(x, total):
    new = mb.add(x=mb.read_state(input=total), y=x)
    return mb.identity(x=mb.coreml_update_state(state=total, value=new), name="y")


def update(old, x):
    return mb.slice_update(x=old, update=x, begin=[0], end=[2])


def test_a_state_persists_and_can_be_read_written_and_copied(path):
    model = Model(build(path, accumulate, half(2), state(2)))
    first = model.make_state()
    model.predict({"x": [1, 2]}, first)["y"][:] = 99
    second = first.copy()
    assert model.predict({"x": [1, 2]}, first)["y"].tolist() == [2, 4]
    assert second.read_state("total").tolist() == [1, 2]
    second.write_state("total", [2049, 0])
    assert second.read_state("total").tolist() == [2048, 0]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_a_large_state_starts_at_zero_and_is_updated_in_place(path, mode):
    def body(x, cache):
        new = mb.coreml_update_state(state=cache, value=update(mb.read_state(input=cache), x))
        return mb.slice_by_size(x=new, begin=[0], size=[3], name="y")

    model = Model(build(path, body, half(2), state(2**19)))
    cache = model.make_state()
    memory = cache.buffers["cache"].tensor
    x = torch.tensor([8.0, 9.0], requires_grad=mode is torch.enable_grad)
    with mode():
        result = model.run({"x": [0, 0]}, cache, observe=lambda *_: x, watch=["x"])
    assert result["y"].tolist() == [8, 9, 0] and memory.sum() == 17
    assert not model.make_state().read_state("cache").any()


def test_misused_states_are_refused(tmp_path, path):
    model = Model(build(path, accumulate, half(2), state(2)))
    other = Model(build(tmp_path / "other.mlpackage", accumulate, half(3), state(3)))
    with pytest.raises(InputError, match="stateful"):
        model.predict({"x": [1, 2]})
    with pytest.raises(InputError, match="another model"):
        model.predict({"x": [1, 2]}, other.make_state())
    with pytest.raises(InputError, match=r"shape \[2\]"):
        model.make_state().write_state("total", [1, 2, 3])
    with pytest.raises(InputError, match="no state 'sum'"):
        model.make_state().read_state("sum")


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_decoding_never_copies_the_cache(path, mode):
    model = Model(language_model(path, "stateful"))
    cache = model.make_state()
    memory = cache.buffers["keyCache"].tensor
    with mode():
        for call in token_layout(model.package).calls([3, 4, 5, 6], steps=2):
            model.run(call.inputs, cache)
    assert cache.buffers["keyCache"].tensor is memory
    assert memory[0].any(-1).tolist() == [True] * 4 + [False] * 12


def old_value_is_used_later(x, cache):
    old = mb.read_state(input=cache)
    mb.coreml_update_state(state=cache, value=update(old, x))
    return mb.identity(x=old, name="y")


def a_view_is_used_later(x, cache):
    old = mb.read_state(input=cache)
    view = mb.reshape(x=old, shape=[2, 2])
    mb.coreml_update_state(state=cache, value=update(old, x))
    return mb.reshape(x=view, shape=[4], name="y")


def read_again_before_the_write(x, cache):
    new = update(mb.read_state(input=cache), x)
    again = mb.read_state(input=cache, name="y")
    mb.coreml_update_state(state=cache, value=new)
    return again


def a_list_holds_the_old_value(x, cache):
    old = mb.read_state(input=cache)
    items = mb.make_list(init_length=1, elem_shape=(4,), dtype="fp16")
    items = mb.list_write(ls=items, index=0, value=old)
    mb.coreml_update_state(state=cache, value=update(old, x))
    return mb.list_read(ls=items, index=0, name="y")


@pytest.mark.parametrize(
    "body",
    [
        old_value_is_used_later,
        a_view_is_used_later,
        read_again_before_the_write,
        a_list_holds_the_old_value,
    ],
)
def test_an_update_does_not_reach_what_was_read_before_it(path, body):
    model = Model(build(path, body, half(2), state(4)))
    cache = model.make_state()
    cache.write_state("cache", [1, 2, 3, 4])
    assert model.predict({"x": [8, 9]}, cache)["y"].tolist() == [1, 2, 3, 4]
    assert cache.read_state("cache").tolist() == [8, 9, 3, 4]


def test_an_update_that_is_not_written_leaves_the_state(path):
    def body(x, cache):
        return mb.identity(x=update(mb.read_state(input=cache), x), name="y")

    model = Model(build(path, body, half(2), state(4)))
    cache = model.make_state()
    assert model.predict({"x": [8, 9]}, cache)["y"].tolist() == [8, 9, 0, 0]
    assert not cache.read_state("cache").any()


def test_two_states_written_from_one_value_stay_apart(path):
    def body(x, a, b):
        shared = mb.coreml_update_state(state=a, value=mb.read_state(input=b))
        return mb.coreml_update_state(state=a, value=update(shared, x), name="y")

    model = Model(build(path, body, half(2), state(4), state(4)))
    both = model.make_state()
    model.predict({"x": [8, 9]}, both)
    assert (both.read_state("a").tolist(), both.read_state("b").any()) == ([8, 9, 0, 0], False)


def test_gradients_survive_later_updates_of_the_cache(path):
    def body(x, cache):
        first = mb.coreml_update_state(state=cache, value=update(mb.read_state(input=cache), x))
        squares = mb.square(x=mb.slice_by_size(x=first, begin=[0], size=[2]))
        mb.coreml_update_state(state=cache, value=update(first, squares))
        return mb.identity(x=squares, name="y")

    model = Model(build(path, body, half(2), state(4)), precision="float32")
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    result = model.run({"x": np.ones(2)}, model.make_state(), observe=lambda *_: x, watch=["x"])
    result["y"].sum().backward()
    assert x.grad.tolist() == [6, 8]
