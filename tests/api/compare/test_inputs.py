"""Whatever the inputs are made of, the models get copies."""

import dataclasses
import enum
import logging
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tensorway as tw


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, state):
        return self.function(x, state)


def compared(function, state):
    module = Calling(function)
    return tw.compare(module, module, (torch.ones(2), state), layers=True)


class Plain:
    def __init__(self, seen):
        self.seen = seen


class Slotted:
    __slots__ = ("seen",)
    __init__ = Plain.__init__


class Tagged(dict):
    __init__ = Plain.__init__


class Proxy:
    def __init__(self, seen):
        self.target = Plain(seen)

    def __getattr__(self, name):
        return getattr(self.target, name)


@dataclasses.dataclass
class Record:
    seen: object


def local(seen):
    class Local(Plain):
        pass

    made = Local(seen)
    made.me, made.hook, made.lock, made.log = made, lambda: 0, threading.Lock(), logging.getLogger("x")
    made.others = torch.eye(2).to_sparse(), np.array([{}]), torch.float16, torch.device("cpu"), bytearray(2)
    made.between_processes = multiprocessing.Lock()
    return made


@pytest.mark.parametrize("holder", [Plain, Slotted, Tagged, Proxy, Record, local])
@pytest.mark.parametrize("wrapped", [False, True])
def test_an_object_of_any_class_is_left_untouched(holder, wrapped):
    def grow(x, state):
        seen = (state["a"][0] if wrapped else state).seen
        seen.append(seen[0].add_(x))
        return torch.stack(seen)

    computed = torch.zeros(2, requires_grad=True) * 2  # which copy.deepcopy refuses
    state = holder([computed])
    assert compared(grow, {"a": [state]} if wrapped else state).ok
    assert [each.tolist() for each in state.seen] == [[0, 0]]


def test_sets_texts_and_random_generators_are_copied_too():
    def spoil(x, state):
        state[0].add(len(state[0]))
        state[1][0] = "b"
        return x * len(state[0]) * state[2].random() * torch.rand(2, generator=state[3])

    state = [set(), np.array(["a"]), np.random.default_rng(0), torch.Generator().manual_seed(0)]
    assert compared(spoil, state).ok
    assert (state[0], state[1][0], state[2].random()) == (set(), "a", np.random.default_rng(0).random())


def test_markers_and_shared_parts_keep_their_identity():
    marker, mode, shared = object(), enum.Enum("Mode", "ON").ON, Plain([torch.ones(1)] * 2)

    def check(x, state):
        assert state[0] is marker
        assert state[1] is mode
        assert state[2] is state[3] is not shared
        assert state[2].seen[0] is state[2].seen[1]
        return x

    assert compared(check, [marker, mode, shared, shared]).ok


def test_a_generator_is_refused_before_it_is_used_up():
    numbers = (each for each in range(3))
    with pytest.raises(tw.InputError, match="cannot copy an input, a generator"):
        compared(lambda x, state: x * sum(state), numbers)
    assert list(numbers) == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_decoder_agrees_with_itself_and_the_callers_cache_does_not_grow():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    module = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)).eval()
    cache = module(torch.tensor([[1, 2, 3]])).past_key_values
    report = tw.compare(
        module, module, {"input_ids": torch.tensor([[4]]), "past_key_values": cache}, layers=True
    )
    assert report.ok
    assert cache.get_seq_length() == 3
