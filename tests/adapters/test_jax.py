import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.experimental.layout import Format, Layout

import tensorway as tw
from tensorway.testing import CHECKS, check_backend

from support import run_python
from support.agreement import converted
from support.frameworks import assert_same, poke_at, sample
from support.jax_values import DTYPES, SUB_BYTE, WIDE, address, make, read, x64
from support.layouts import placed

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
add_one_in_place = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("check", CHECKS)
def test_conformance(check, wide):
    with x64(wide):
        check_backend("jax", check, read=read)


@pytest.mark.parametrize("name", [name for name in DTYPES if name not in SUB_BYTE])
def test_each_dtype_is_shared_both_ways(name):
    array = placed(sample(name, (3, 5)))
    theirs = make(array)
    with x64(True):
        ours, view = converted(array, "jax"), converted(theirs, "numpy")
    assert_same(view, array)
    array.view(np.uint8)[0, 0] ^= 1
    poke_at(address(theirs))
    assert_same(read(ours), array)
    assert_same(view, array)


@pytest.mark.parametrize("name", SUB_BYTE)
def test_sub_byte_dtypes_are_one_copy_each_way(name):
    array = sample(name, (3, 5))
    theirs = make(array)
    assert_same(read(converted(array, "jax", "unpacked")), array)
    assert_same(converted(theirs, "numpy", "packed"), array)
    assert converted(theirs, "jax") is theirs
    assert_same(read(tw.convert(tw.as_tensor(array), "jax")), array)


@pytest.mark.parametrize("name", WIDE)
def test_64_bit_data_is_refused_whenever_jax_would_narrow_it(name):
    for value in (placed(np.ones(4, name)), placed(np.ones(4, name), 16), make(np.ones(4, name))):
        for _ in range(2):
            with x64(True):
                assert tw.convert(value, "jax").dtype == name
            for call in (tw.convert, tw.explain):
                with x64(False), pytest.raises(tw.UnsupportedError, match=f"{name}.*jax_enable_x64"):
                    call(value, "jax")


def test_a_64_bit_array_still_leaves_jax_after_the_mode_is_off():
    array = np.array([2**60 + 1])
    with x64(False):
        assert_same(converted(make(array), "numpy"), array)


@pytest.mark.parametrize("offset", [4, 16, 32])
def test_memory_off_a_64_byte_boundary_is_one_copy(offset):
    assert_same(read(converted(placed(VALUES, offset), "jax", "unaligned")), VALUES)


def test_aligned_memory_is_shared_after_its_unaligned_twin_was_copied():
    tw.convert(placed(VALUES, 4), "jax", dtype="float32")
    array = placed(VALUES)
    assert address(tw.convert(array, "jax", dtype="float32")) == array.ctypes.data


def test_transposed_memory_is_copied_so_that_jax_reads_it_rightly():
    array = placed(VALUES).transpose(2, 0, 1)
    result = converted(array, "jax", "not_dense")
    assert_same(read(jax.device_put(result, result.device, may_alias=False) + 0), array)


def test_an_axis_of_length_one_gives_no_odd_layout():
    array = placed(VALUES[0])[:, None]
    double = jax.jit(lambda x: 2 * x).lower(array).compile()
    assert_same(read(double(converted(array, "jax"))), 2 * array)


def test_an_array_with_a_layout_of_its_own_is_shared_with_its_strides():
    plain = make(VALUES)
    value = jax.device_put(plain, Format(Layout((2, 0, 1)), plain.sharding))
    view = converted(value, "numpy")
    assert view.ctypes.data == address(value)
    assert_same(view, VALUES)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_scalars_and_empties_cross_quietly(shape, name, capfd):
    array = placed(sample(name, shape), 4 if shape else 0)
    assert_same(read(converted(array, "jax")), array)
    assert_same(converted(make(array), "numpy"), array)
    assert not capfd.readouterr().err


def test_an_empty_sub_byte_array_is_no_copy():
    array = sample("int4", (0, 3))
    assert_same(converted(converted(array, "jax"), "numpy"), array)


def test_what_leaves_jax_is_read_only():
    for value in (make(VALUES), make(sample("bfloat16", 4)), tw.convert(placed(VALUES), "jax")):
        assert not tw.convert(value, "numpy").flags.writeable
        assert tw.from_dlpack(value).buffer.readonly
        assert converted(value, "torch", "read_only").data_ptr() != address(value)
        assert tw.convert(value, "torch", will_not_write=True).data_ptr() == address(value)


def test_read_only_memory_is_shared_and_donation_never_writes_to_it(tmp_path):
    np.zeros(4096, np.float32).tofile(tmp_path / "zeros")
    mapped = np.asarray(np.memmap(tmp_path / "zeros", np.float32, "r"))  # a write would end the process
    value = converted(mapped, "jax")
    assert address(value) == mapped.ctypes.data
    assert (read(add_one_in_place(value)) == 1).all()
    assert not mapped.any()


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize("spend", [add_one_in_place, lambda x: x.delete()], ids=["donated", "deleted"])
def test_borrowed_memory_outlasts_donation_and_deletion(spend, name):
    value = make(np.full(1 << 16, 7, jnp.dtype(name)))
    view = tw.convert(value, "numpy")
    jax.block_until_ready([spend(value), *(jnp.zeros(1 << 16, name) + each for each in range(4))])
    assert (view == 7).all()


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_result_is_waited_for(name):
    ones = jnp.ones((512, 512), name)
    assert tw.convert(ones @ ones @ ones, "numpy")[-1, -1] == 512**2


def test_round_trips_keep_no_earlier_array_alive():
    first = make(VALUES)
    second = tw.convert(tw.convert(first, "numpy"), "jax")
    alive = weakref.ref(second)
    third = tw.convert(tw.convert(second, "numpy"), "jax")
    del second
    assert alive() is None
    assert address(third) == address(first)
    assert tw.as_tensor(third).buffer is tw.as_tensor(tw.convert(tw.as_tensor(third), "jax")).buffer


def test_jax_threads_may_drop_the_last_reference():
    code = """
        import jax, tensorway as tw
        square = jax.jit(lambda x: x @ x)
        for _ in range(200):
            result = square(tw.convert(tw.zeros((128, 128)), "jax"))
            tw.convert(square(result), "numpy")
        pending = [square(tw.convert(tw.zeros((512, 512)), "jax")) for _ in range(8)]
    """
    run_python(code)


def test_host_memory_becomes_a_constant_while_tracing():
    found = []

    @jax.jit
    def add(x):
        found.extend(tw.convert([placed(VALUES), placed(VALUES, 4), sample("int4", 4)], "jax"))
        return x + found[0] + found[1]

    assert_same(read(add(1)), 2 * VALUES + 1)
    assert not any(isinstance(each, jax.core.Tracer) for each in found)


def test_a_transfer_guard_does_not_stop_a_hand_off():
    with jax.transfer_guard("disallow_explicit"):
        results = tw.convert(tw.convert([VALUES, sample("int4", 4)], "jax"), "numpy")
    assert_same(results[1], sample("int4", 4))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_a_tracer_is_refused(transform):
    with pytest.raises(tw.UnsupportedError, match=r"tracer.*pure_callback"):
        transform(lambda x: tw.convert(x, "numpy"))(jnp.ones(2))


def test_what_is_not_plain_data_is_refused_with_the_fix():
    deleted = make(VALUES)
    deleted.delete()
    cases = [
        (jax.random.key(0), "key_data"),
        (sparse.BCOO.fromdense(jnp.eye(2)), "todense"),
        (deleted, "deleted or donated"),
        (jnp.ones(2, jnp.float8_e3m4), "float8_e3m4.*astype"),
        *([(jax.new_ref(jnp.ones(2)), r"ref\[...\]")] if hasattr(jax, "new_ref") else []),
    ]
    for value, advice in cases:
        with pytest.raises(tw.UnsupportedError, match=advice):
            tw.convert(value, "numpy")


def test_jax_dtypes_resolve():
    assert [tw.dtype(each) for each in (jnp.float32, jnp.bfloat16, jnp.int4, jnp.bool_)] == [
        tw.float32,
        tw.bfloat16,
        tw.int4,
        tw.bool,
    ]


def test_a_hand_off_needs_nothing_private_to_jaxlib(monkeypatch):
    monkeypatch.setattr("tensorway.adapters.jax.backend._JAXLIB", None)
    array = placed(VALUES)
    assert address(converted(array, "jax")) == array.ctypes.data


def test_several_cpu_devices():
    code = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
        import jax, ml_dtypes, numpy as np, tensorway as tw
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        devices = jax.devices("cpu")
        mesh = Mesh(np.array(devices).reshape(2, 2), ("x", "y"))
        for dtype in (np.float32, ml_dtypes.bfloat16):
            array = np.arange(24).reshape(4, 6).astype(dtype)
            for spec in (P("x", "y"), P(None, "y"), P(("y", "x"))):
                value = jax.device_put(array, NamedSharding(mesh, spec))
                with tw.trace_copies() as trace:
                    assert tw.convert(value, "jax") is value
                    assert tw.convert(value, "numpy").tolist() == array.tolist()
                assert [copy.reason for copy in trace] == ["it is sharded over 4 devices"]
            for place in (NamedSharding(mesh, P()), devices[3]):
                value = jax.device_put(array, place)
                view = tw.convert(value, "numpy", copy=False)
                assert view.ctypes.data == value.addressable_data(0).unsafe_buffer_pointer()
                assert view.tolist() == array.tolist()
                assert tw.as_tensor(value).device == tw.Device("cpu")
                assert tw.convert(value, "jax") is value
        with jax.default_device(devices[2]):
            for dtype in ("float32", "int4"):
                assert tw.convert(tw.zeros(4, dtype), "jax").device == devices[0]
    """
    run_python(code)
