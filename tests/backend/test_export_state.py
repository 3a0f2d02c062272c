"""`tw.export` changes nothing of the user's, in any thread, and its module can be copied."""

import argparse
import collections
import copy
import functools
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw

TABLES, LATEST = {}, None


@functools.cache
def cached_table(length):
    return torch.arange(length).cos()


class Slotted:
    __slots__ = ("table",)


class Caching(torch.nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.slotted = 0, [], Slotted()
        self.weight = torch.nn.Parameter(torch.ones(4))

    @torch.enable_grad()
    def forward(self, x, notes):
        global LATEST
        self.calls += 1
        self.history.append(x)
        self.register_buffer("late", x * 2)
        Caching.shared = self.slotted.table = LATEST = TABLES[4] = notes["last"] = cached_table(4)
        self.weight.grad = x.flatten()[:4]
        return x * self.weight * LATEST if x.dim() == 2 else x.lgamma()


@pytest.mark.parametrize("is_refused", [False, True])
def test_whatever_the_function_stores_is_put_back(is_refused):
    module, notes = Caching(), {"last": 3}
    if is_refused:
        with pytest.raises(tw.CompileError, match="lgamma"):
            tw.export(module, torch.ones(1, 2, 4), notes)
    else:
        tw.export(module, torch.ones(2, 4), notes)
    assert (module.calls, module.history, notes, TABLES) == (0, [], {"last": 3}, {})
    assert LATEST is Caching.shared is module.weight.grad is None
    assert list(module.state_dict()) == ["weight"]
    assert not hasattr(module.slotted, "table")
    assert type(cached_table(4)) is torch.Tensor
    cached_table.cache_clear()


def test_a_closure_and_what_a_hook_stores_are_put_back():
    last, seen, x = None, [], torch.ones(3, requires_grad=True)

    def function(x):
        nonlocal last
        x.register_hook(seen.append)
        return (last := x.sin())

    tw.export(function, x)
    assert (last, seen, x.grad, x._backward_hooks) == (None, [], None, None)


@pytest.mark.parametrize(
    "kind",
    [collections.UserDict, collections.ChainMap, weakref.WeakKeyDictionary, weakref.WeakValueDictionary],
)
def test_a_cache_of_a_librarys_type_is_put_back(kind):
    cache, options, kept = kind(), argparse.Namespace(), Caching()

    def function(x):
        cache[Caching] = options.last = x * 2
        weakref_to_kept().history.append(x)
        return cache[Caching]

    weakref_to_kept = weakref.ref(kept)
    tw.export(function, torch.ones(3))
    assert (len(cache), vars(options), kept.history) == (0, {}, [])


def test_what_a_distribution_computes_on_demand_is_put_back():
    prior = torch.distributions.Categorical(logits=torch.zeros(4))
    tw.export(lambda x: x * prior.probs, torch.ones(4))
    assert prior.probs.tolist() == [0.25] * 4


def test_a_lazy_module_is_refused_until_it_has_run():
    layer, x = torch.nn.LazyLinear(2), torch.ones(3, 4)
    with pytest.raises(tw.CompileError, match="uninitialised parameter"):
        tw.export(layer, x)
    expected = layer(x)
    torch.testing.assert_close(tw.compile(tw.export(layer, x))(x), expected)


def test_random_states_are_put_back():
    def function(x):
        torch.manual_seed(5)
        return x * random.random()

    before = torch.get_rng_state().tolist(), random.getstate()
    tw.export(function, torch.ones(3))
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


@pytest.mark.parametrize(
    "write", [lambda held: held.add_(1), lambda held: held[1:].zero_(), lambda held: held.data.mul_(2)]
)
def test_a_write_to_a_held_tensor_is_refused_before_it_happens(write):
    held = torch.ones(3)
    with pytest.raises(tw.CompileError, match="writes to a tensor that it holds"):
        tw.export(lambda x: x + write(held).sum(), torch.ones(3))
    assert (held.tolist(), held._version) == ([1, 1, 1], 0)


def test_an_assignment_to_data_is_refused_before_it_happens():
    weight, other = torch.nn.Parameter(torch.ones(3)), torch.zeros(3)

    def function(x):
        weight.data = other
        return x * weight

    with pytest.raises(tw.CompileError, match=r"assigns to a tensor's \.data"):
        tw.export(function, torch.ones(3))
    assert weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_count(mode):
    with mode():
        text = str(tw.export(torch.relu, torch.ones(3)))
    assert text == str(tw.export(torch.relu, torch.ones(3)))


def test_threads_export_what_one_would():
    def text(length):
        return str(tw.export(lambda x: x.relu().softmax(0), torch.empty(length)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(2, 10))) == list(map(text, range(2, 10)))


def test_a_long_module_can_be_pickled_and_copied():
    steps = "".join(f"%v{i + 1} = math.sin %v{i} : f32\n" for i in range(1500))
    module = tw.parse(f"func.func @f(%v0: f32) -> f32 {{\n{steps}return %v1500 : f32 }}")
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert twin.op is not module.op
        assert str(twin) == str(module)
