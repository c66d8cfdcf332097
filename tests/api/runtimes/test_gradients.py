"""Gradients through `as_torch` and `as_jax`, against finite differences and each framework's own."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads
from torch import nn
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks

import tensorway as tw

from support import ROOT, models, run_python, tflite

jitted_or_not = pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "plain"])


def tracked(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype).requires_grad_()


def mixed(x, weights, rows, power=2):
    hidden = jnp.tanh(x @ weights["w"] + weights["b"])
    return {"picked": hidden[rows], "best": hidden.argmax(), "size": (x**power).sum()}


@jitted_or_not
def test_a_jax_layer_agrees_with_finite_differences(wrap):
    layer, rows = tw.Model(wrap(mixed), "jax").as_torch(), torch.tensor([1, 1, 0])

    def function(x, w, b):
        out = layer(x.T, {"w": w, "b": b}, rows)
        assert not out.best.requires_grad
        return out.picked, out.size

    with jax.enable_x64(True):
        inputs = [tracked(*shape, dtype=torch.float64) for shape in ((3, 2), (3, 2), (2,))]
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_jax_layer_gives_pytorchs_own_gradient(dtype):
    x, rows = tracked(3, 2, dtype=dtype), torch.tensor([1, 0, 1])
    layer = tw.Model(jax.jit(lambda a, pair, rows: (a * pair[0] * pair[1])[rows])).as_torch()
    (found,) = torch.autograd.grad(layer(x.T, [x.T] * 2, rows).relu_().sum(), x)
    (wanted,) = torch.autograd.grad((x.T**3)[rows].relu().sum(), x)
    torch.testing.assert_close(found, wanted)


def test_one_tensor_may_be_two_inputs_and_two_outputs():
    x = tracked(4)
    for wrap in (jax.jit, lambda function: function):
        first, second, same = tw.Model(wrap(lambda a, b: (*[a * b] * 2, a)), "jax").as_torch()(x, x)
        (found,) = torch.autograd.grad((first + 2 * second + same).sum(), x)
        torch.testing.assert_close(found, 6 * x + 1)


@jitted_or_not
def test_what_changes_before_backward_gives_an_error_or_the_right_gradient(wrap):
    layer, x, factor = (
        tw.Model(wrap(lambda x, y: jnp.exp(x * y)), "jax").as_torch(),
        tracked(4),
        torch.ones(4),
    )
    (found,) = torch.autograd.grad(layer(x, factor).add_(5).sum(), x)
    torch.testing.assert_close(found, x.exp())
    loss = layer(x, factor).sum()
    factor.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@jitted_or_not
@pytest.mark.parametrize("kind", ["numpy", "tensorway", "inference"])
def test_an_input_that_autograd_cannot_watch_may_change_before_backward(wrap, kind):
    with torch.inference_mode(kind == "inference"):
        memory = torch.full((4,), 3.0)
    x, factor = tracked(4), memory if kind == "inference" else tw.convert(memory, kind)
    loss = tw.Model(wrap(lambda x, y: x * y), "jax").as_torch()(x, factor).sum()
    with torch.inference_mode():
        memory.zero_()
    assert torch.autograd.grad(loss, x)[0].tolist() == [3] * 4


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@jitted_or_not
def test_a_registered_pytree_crosses_both_ways_with_its_gradients(wrap):
    model = tw.Model(wrap(lambda pair: Pair(pair.first * pair.second, pair.second)), "jax")
    x, factor = tracked(4), torch.full((4,), 3.0)
    found = model.as_torch()(Pair(x, factor))
    assert torch.autograd.grad(found.first.sum(), x)[0].tolist() == [3] * 4
    plain = model(Pair(torch.arange(4), factor)).output
    factor.zero_()
    assert torch.equal(plain.first, torch.tensor([0.0, 3, 6, 9]))
    assert plain.second.tolist() == found.second.tolist() == [3] * 4


def test_backward_frees_what_jax_saved():
    loss = tw.Model(jax.jit(jnp.sin)).as_torch()(tracked(1234)).sum()

    def saved():
        gc.collect()
        return sum(each.shape == (1234,) for each in jax.live_arrays())

    assert saved()
    torch.autograd.grad(loss, loss.grad_fn.next_functions[0][0].next_functions[0][0].variable)
    assert not saved()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_derivatives_that_a_jax_layer_lacks_are_errors():
    layer, x = tw.Model(jax.jit(jnp.sin)).as_torch(), tracked(2)
    with pytest.raises(tw.UnsupportedError, match="first derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tw.UnsupportedError, match="reverse mode"):
        layer(torch.autograd.forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    with pytest.raises(tw.UnsupportedError, match="complex"):
        layer(tracked(2, dtype=torch.complex64)).abs().sum().backward()


@pytest.mark.parametrize("source", [np.negative, tflite.unary("NEG").bytes()], ids=["numpy", "litert"])
def test_backward_through_a_runtime_without_gradients_is_an_error(source):
    x = tracked(2)
    y = tw.Model(source).as_torch()(x)
    assert torch.equal(y, -x)
    with pytest.raises(tw.UnsupportedError, match="which has none"):
        (y + x).sum().backward()


@pytest.mark.parametrize("source", [nn.Tanh(), models.unary("Neg")], ids=["torch", "ort"])
def test_layers_of_the_first_runtimes_stay_detached(source):
    assert not tw.Model(source).as_torch()(tracked(2)).requires_grad


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.linear, self.dropout = nn.Embedding(4, 2, sparse=True), nn.Linear(3, 2), nn.Dropout()
        self.twin, self.unused = self.linear, nn.Parameter(torch.ones(1))

    def forward(self, x, ids, gain=1.0):
        hidden = self.dropout(self.linear(x.mul_(gain)) + self.twin(x) * self.table(ids)).tanh()
        return {
            "loss": nn.functional.cross_entropy(hidden, ids % 2),
            "hidden": hidden,
            "best": hidden.argmax(),
        }


X, IDS = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 2), np.int32([3, 0])


def test_a_module_in_jax_agrees_with_finite_differences():
    with jax.enable_x64(True):
        function = tw.Model(Mixed().double()).as_jax()

        @jax.jit
        def outputs(parameters, x):
            out = function.apply(parameters, x.T, IDS.astype(np.int64), gain=2.0)
            return out.loss, out.hidden

        check_grads(outputs, (function.parameters(), jnp.asarray(X, np.float64)), 1, modes=["rev"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_module_in_jax_gives_pytorchs_own_gradients_and_is_left_as_it_was(dtype):
    module = Mixed().to(getattr(torch, dtype))
    function, x = tw.Model(module).as_jax(), jnp.asarray(X.T, dtype)
    found, of_x = jax.jit(jax.grad(lambda p, x: function.apply(p, x, IDS, 2.0).loss, (0, 1)))(
        function.parameters(), x
    )
    assert module.training
    assert all(each.grad is None for each in module.parameters())
    assert np.array_equal(x, X.T.astype(x.dtype))

    given = torch.tensor(X.T.copy()).to(module.unused.dtype).requires_grad_()
    module.eval()(given.clone(), torch.tensor(IDS).long(), 2.0)["loss"].backward()
    wanted = {
        n: torch.zeros(1) if p.grad is None else p.grad.to_dense() for n, p in module.named_parameters()
    }
    assert {each.dtype.name for each in (of_x, *found.values())} == {dtype}
    np.testing.assert_allclose(of_x.astype("float32"), given.grad.float(), atol=1e-6)
    assert found.keys() == wanted.keys()
    for name, each in wanted.items():
        np.testing.assert_allclose(found[name].astype("float32"), each.float(), atol=1e-6)


def test_a_module_in_jax_follows_its_weights_and_works_under_vmap():
    module = nn.Linear(2, 1, bias=False)
    function = tw.Model(module).as_jax()
    for weight in (1, 2):
        nn.init.constant_(module.weight, weight)
        assert (
            function(np.float32([1, 2])).tolist()
            == jax.jit(function)(jnp.float32([1, 2])).tolist()
            == [3 * weight]
        )
    assert jax.vmap(jax.grad(lambda x: function(x)[0]))(X).tolist() == [[2, 2]] * 3
    assert function.apply({"weight": jnp.zeros((1, 2))}, torch.ones(2)).tolist() == [0]
    for parameters, words in (({"bias": X}, "no parameter 'bias'"), ({"weight": X}, r"shape \(1, 2\)")):
        with pytest.raises(tw.InputError, match=words):
            function.apply(parameters, X)


def test_any_model_runs_under_jit_and_its_gradient_is_an_error():
    function, x = tw.Model(models.sum_and_product()).as_jax(), jnp.asarray(X.T)
    assert np.array_equal(jax.jit(function)(x, b=x).product, x * x)
    with pytest.raises(tw.UnsupportedError, match="on ort, which has none"):
        jax.grad(lambda x: function(x, x).sum.sum())(x)
    assert np.allclose(
        jax.grad(lambda x: (x * function(*[jax.lax.stop_gradient(x)] * 2).sum).sum())(x), 2 * x
    )


@pytest.mark.parametrize("element", [6, 7], ids=["int32", "int64"])
def test_integers_reach_a_model_in_the_width_that_it_declares(element):
    function = tw.Model(models.unary("Neg", source=element, result=element)).as_jax()
    assert jax.jit(function)(jnp.arange(3)).tolist() == [0, -1, -2]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * torch.rand_like(x), "changed when the model ran again"),
        (lambda x: (x + torch.rand_like(x)).masked_fill(x < 0, -1e9), "changed when the model ran again"),
        (lambda x: x.detach() * 2, "have no gradient"),
        (lambda x: x.detach() * nn.Parameter(torch.ones(1)), "have no gradient"),
        (lambda x: x[x > 0], "may not change a shape"),
        (lambda x: (x, x.sum().item()), "holds a float"),
        (lambda x: (x, x.long() << 40), "int32 cannot"),
    ],
)
def test_what_would_be_wrong_under_jax_is_an_error(function, words):
    layer = tw.Model(Apply(function)).as_jax()
    with pytest.raises(Exception, match=words):
        jax.jit(jax.grad(lambda x: jnp.sin(jax.tree.leaves(layer(x))[0]).sum()))(X).block_until_ready()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(2, 2),
        lambda: nn.TransformerEncoderLayer(2, 1, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    ],
    ids=["gru", "transformer", "parametrized"],
)
def test_modules_that_keep_their_weights_in_their_own_way_take_others(make):
    donor, function = make().eval(), tw.Model(make()).as_jax()
    weights = {name: each.detach().numpy() for name, each in donor.named_parameters()}
    found = jax.grad(lambda weights: jax.tree.leaves(function.apply(weights, X))[0][:, 0].sum())(weights)
    jax.tree.leaves(donor(torch.from_numpy(X)))[0][:, 0].sum().backward()
    for name, each in donor.named_parameters():
        np.testing.assert_allclose(found[name], each.grad, atol=1e-5)


def test_a_parameter_that_cannot_be_replaced_is_an_error():
    module = Apply(lambda x: module.linear(x))
    module.linear = nn.Linear(2, 2)
    function = tw.Model(module).as_jax()
    with pytest.raises(tw.UnsupportedError, match="cannot be replaced"):
        function.apply(function.parameters(), X)


A, B = jnp.float32([1, 2, 3]), jnp.float32([2, 3, 5])
GRADIENTS = {
    "of_a": lambda f: jax.grad(lambda a: f(a, B).sum())(A),
    "of_b": lambda f: jax.grad(lambda b: f(A, b).sum())(B),
    "of_both": lambda f: jax.grad(lambda a, b: f(a, b).sum(), (0, 1))(A, B),
    "scan": lambda f: jax.grad(lambda b: jax.lax.scan(lambda a, _: (f(a, b), 0), A, length=2)[0].sum())(B),
    "vmap": lambda f: jax.grad(lambda b: jax.vmap(f, (0, None))(jnp.stack([A, B]), b).sum())(B),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda b: f(A, b).sum()))(B),
}


class Product(nn.Module):
    def forward(self, a, b):
        return a * b * b


@jitted_or_not
@pytest.mark.parametrize(
    "order",
    ["of_both scan", "of_b of_a vmap", "of_b of_a checkpoint", "checkpoint of_a of_b", "scan of_a of_both"],
)
def test_a_gradient_does_not_depend_on_those_taken_before_it(wrap, order):
    function = wrap(tw.Model(Product()).as_jax())
    for name in order.split():
        assert np.array_equal(GRADIENTS[name](function), GRADIENTS[name](Product().forward)), name


def test_a_module_in_jax_gets_its_dicts_in_the_callers_order():
    function = tw.Model(Apply(lambda parts: torch.cat(list(parts[0].values())))).as_jax()
    assert function([{"z": A, "a": B}]).tolist() == [*A, *B]
    assert function([{"a": B, "z": A}]).tolist() == [*B, *A]
    found = jax.grad(lambda z, a: function([{"z": z, "a": a}])[0], (0, 1))(A, B)
    assert np.array_equal(found, [[1, 0, 0], [0, 0, 0]])


def in_order(parts):
    first, second = parts.values()
    return {"mean": first * 2, "logvar": {"z": second * 3, "a": second}}


def in_flax(function):
    from flax import nnx

    class Wrapper(nnx.Module):
        def __call__(self, parts):
            return function(parts)

    return Wrapper()


@pytest.mark.parametrize("wrap", [lambda function: function, in_flax], ids=["function", "flax"])
@pytest.mark.parametrize("tracks", [False, True])
def test_a_jax_layer_keeps_the_order_of_dicts_with_and_without_gradients(wrap, tracks):
    layer, x = tw.Model(wrap(in_order), "jax").as_torch(), torch.ones(1, requires_grad=tracks)
    for first, second in ("za", "az"):
        mean, logvar = layer({first: x, second: x * 5})
        assert (mean.item(), [each.item() for each in logvar.values()]) == (2, [15, 5])
        if tracks:
            assert torch.autograd.grad(mean + logvar["z"], x)[0].item() == 17


@pytest.mark.parametrize(
    "hooks",
    [lambda: saved_tensors_hooks(torch.clone, lambda each: each), allow_mutation_on_saved_tensors],
    ids=["copying", "allow_mutation"],
)
def test_an_input_that_changed_is_noticed_under_hooks_that_save_tensors(hooks):
    layer, x = tw.Model(jax.jit(lambda x: x * jnp.sin(x))).as_torch(), tracked(64) * 1
    with hooks():
        loss = layer(x).sum()
        x.mul_(3)
        with pytest.raises(tw.ModelError, match="changed in place"):
            loss.backward()


@pytest.mark.parametrize(("own", "given"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_the_gradient_of_an_input_that_is_cast_has_the_inputs_dtype(own, given):
    module = nn.Linear(2, 1).to(getattr(torch, own))
    nn.init.constant_(module.weight, 3)
    found = jax.grad(lambda x: tw.Model(module, cast_inputs=True).as_jax()(x).sum())(jnp.ones(2, given))
    assert (found.dtype.name, found.tolist()) == (given, [3, 3])


def test_an_output_that_does_not_depend_on_an_input_gives_it_zero():
    function = tw.Model(Apply(lambda pair: (pair[0] * 2, pair[1] * 2))).as_jax()
    assert jax.grad(lambda a: function([a, B])[1].sum() + a.sum())(A).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "use", [torch.Tensor.item, lambda gain: (1 - gain).argmin(), lambda gain: torch.cat([gain]).detach()]
)
def test_a_parameter_that_is_reached_by_a_reference_without_a_gradient_is_an_error(use):
    module = Apply(lambda x: x * use(module.gain))
    module.gain = nn.Parameter(torch.ones(1))
    function = tw.Model(module).as_jax()
    for _ in range(2):
        with pytest.raises(tw.UnsupportedError, match="'gain' cannot be replaced"):
            function.apply(function.parameters(), X)


def test_a_reference_may_read_a_parameters_shape_and_dtype():
    module = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x.to(weight.dtype) + weight.size(0)))
    weight, function = module[0].weight, tw.Model(module).as_jax()
    zeros = jax.tree.map(jnp.zeros_like, function.parameters())
    assert function.apply(zeros, X).tolist() == [[2, 2]] * 3


def test_a_compiled_modules_parameter_is_an_error():
    function = tw.Model(torch.compile(nn.Linear(2, 2), backend="eager")).as_jax()
    with pytest.raises(tw.UnsupportedError, match="cannot be replaced"):
        function.apply(function.parameters(), X)


def test_a_parameter_that_evaluation_merged_away_is_an_error():
    class Lora(nn.Module):
        def __init__(self):
            super().__init__()
            self.change, self.weight, self.merged = nn.Parameter(torch.ones(2)), torch.ones(2), False

        def train(self, mode=True):
            if mode == self.merged:
                self.weight, self.merged = self.weight + self.change.data * (-1 if mode else 1), not mode
            return super().train(mode)

        def forward(self, x):
            return x * (self.weight if self.merged else self.weight + self.change)

    function = tw.Model(Lora()).as_jax()
    assert np.array_equal(function(X), X * 2)
    with pytest.raises(tw.UnsupportedError, match=r"'change'.*merged"):
        function.apply(function.parameters(), X)


def test_a_second_derivative_in_jax_is_an_error():
    function = tw.Model(nn.Tanh()).as_jax()
    with pytest.raises((ValueError, TypeError), match=r"JVP|forward-mode"):
        jax.grad(jax.grad(function))(jnp.float32(1))


def test_the_example_trains_a_mixed_network_from_either_side():
    lines = run_python((ROOT / "examples/mixed_network.py").read_text()).splitlines()
    losses = [[float(word) for word in line.split()[-3::2]] for line in lines]
    assert [last < first / 10 for first, last in losses] == [True, True]
