"""Races between a writer on a side stream and each consumer, and the reuse of memory."""

import gc
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import tensorway as tw
from tensorway.core import _native
from tensorway.core.devices import streams

from support import ROOT, capsules, gpu, run_python

pytestmark = pytest.mark.usefixtures("driver")

SIZE = 1024
INFO = tw.TensorInfo.create_nd([SIZE], "uint8")


class Interface:
    def __init__(self, address, stream):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (SIZE,),
            "typestr": "|u1",
            "data": (address, False),
            "stream": stream,
        }


@contextmanager
def producing(kind):
    """Gives a function for a value, the value's address, and the side stream on which it is written."""
    if kind in gpu.FRAMEWORKS:
        framework = gpu.FRAMEWORKS[kind]()
        stream, handle = framework.stream()
        with framework.on(stream):
            value = framework.empty(SIZE)

        def take():
            with framework.on(stream):
                return tw.as_tensor(value)

        yield take, framework.address(value), handle
        return
    memory, stream = gpu.Memory(SIZE), gpu.Stream()
    takes = {
        "address": lambda: tw.Tensor.wrap(memory.address, INFO, device="cuda", stream=stream),
        "interface": lambda: tw.as_tensor(Interface(memory.address, stream.ptr)),
    }
    yield takes[kind], memory.address, stream.ptr
    memory.free()


def consumer(kind, request):
    """A function that reads a tensor as that consumer's next kernel would."""
    stream = gpu.Stream()
    if kind in gpu.FRAMEWORKS:
        framework = gpu.FRAMEWORKS[kind]()
        own, handle = framework.stream()

        def through_framework(tensor):
            with framework.on(own):
                value = tw.convert(tensor, kind, copy=False)
                return gpu.read(framework.address(value), SIZE, handle)

        return through_framework
    if kind == "jax":
        request.getfixturevalue("jax_on_cuda")
        return lambda tensor: np.asarray(tw.convert(tensor, "jax", copy=False) + 0)
    if kind == "ort":
        request.getfixturevalue("ort_on_cuda")

    def through_capsule(tensor):
        managed = capsules.consume(tensor.__dlpack__(stream=stream.ptr, max_version=(1, 0)))
        data = gpu.read(managed.tensor.data, SIZE, stream.ptr)
        capsules.release(managed)
        return data

    def through_interface(tensor):
        interface = tensor.__cuda_array_interface__
        gpu.finish(interface["stream"])
        return gpu.read(interface["data"][0], SIZE, stream.ptr)

    def into_another_stream(tensor):
        scratch = tw.from_dlpack(tw.empty(SIZE, "uint8", device="cuda"), stream=stream)
        tensor.copy_to(scratch)
        return gpu.read(scratch.address, SIZE, stream.ptr)

    return {
        "capsule": through_capsule,
        "interface": through_interface,
        "copy_to": into_another_stream,
        "to_host": lambda tensor: tensor.to_host().numpy(),
        "cast": lambda tensor: tensor.astype("float32").to_host().numpy(),
        "ort": lambda tensor: gpu.read(tensor.ort(copy=False).data_ptr(), SIZE, stream.ptr),
    }[kind]


def stale_reads(producer, read, races):
    stale = 0
    with producing(producer) as (take, address, stream):
        for race in range(races):
            gpu.stall(stream)
            gpu.fill(address, race % 100, SIZE, stream)
            stale += not (read(take()) == race % 100).all()
            gpu.finish(stream)
    return stale


CONSUMERS = ["capsule", "interface", "copy_to", "to_host", "cast", "torch", "cupy", "jax", "ort"]


@pytest.mark.parametrize("kind", CONSUMERS)
@pytest.mark.parametrize("producer", ["address", "interface", "torch", "cupy"])
def test_no_consumer_reads_stale_data(producer, kind, request, calls):
    races = 10 if gpu.is_simulated() else 1000  # the simulator loses every race that can be lost
    assert stale_reads(producer, consumer(kind, request), races) == 0
    assert not {"cuCtxSynchronize", "cuStreamSynchronize"} & set(calls)


@pytest.mark.parametrize("kind", CONSUMERS)
def test_the_race_is_lost_when_the_ordering_is_removed(kind, request, monkeypatch):
    track, idle = streams.track, gpu.Stream()
    monkeypatch.setattr(
        streams, "track", lambda view, _, **rest: track(view, streams.given(view.device, idle), **rest)
    )
    assert stale_reads("address", consumer(kind, request), 10 if gpu.is_simulated() else 100) > 0


@pytest.mark.parametrize("names", [("torch", "cupy"), ("cupy", "torch")], ids="-".join)
@pytest.mark.parametrize("streams_differ", [True, False])
def test_one_framework_hands_straight_to_another(names, streams_differ, calls):
    source, target = (gpu.FRAMEWORKS[name]() for name in names)
    writer, handle = source.stream()
    reader, readers_handle = target.stream() if streams_differ else (target.adopt_stream(handle), handle)
    with source.on(writer), target.on(reader):
        value = source.empty(SIZE)
        for race in range(10 if gpu.is_simulated() else 1000):
            gpu.stall(handle)
            gpu.fill(source.address(value), race % 100, SIZE, handle)
            shared = tw.convert(value, target.name, copy=False)
            assert (gpu.read(target.address(shared), SIZE, readers_handle) == race % 100).all()
    assert ("cuStreamWaitEvent" in calls) == streams_differ


def test_nothing_is_done_when_both_use_the_same_stream(framework, calls):
    tw.convert(tw.convert(tw.as_tensor(framework.empty(SIZE)), framework.name), "cupy")
    stream, handle = framework.stream()
    with framework.on(stream):
        tensor = tw.as_tensor(framework.empty(SIZE))
        assert tensor.stream == handle
        tw.convert(tensor[1:], framework.name)
        tensor.__dlpack__(stream=handle)
    assert calls == []


def test_a_tensor_sees_what_a_consumer_wrote_on_its_own_stream(framework):
    tensor = tw.zeros(SIZE, "uint8", device="cuda")
    stream, handle = framework.stream()
    for byte, read in enumerate(
        [lambda: tensor.to_host().numpy(), lambda: gpu.read(tensor.address, SIZE, tensor.stream)]
    ):
        with framework.on(stream):
            value = tw.convert(tensor, framework.name)
        gpu.stall(handle)
        gpu.fill(framework.address(value), byte + 1, SIZE, handle)
        assert (read() == byte + 1).all()


def test_a_source_may_be_overwritten_as_soon_as_it_was_copied(framework):
    (first, writer), (second, reader) = framework.stream(), framework.stream()
    with framework.on(first):
        value = framework.empty(SIZE)
        gpu.fill(framework.address(value), 1, SIZE, writer)
        tensor = tw.as_tensor(value)
    with framework.on(second):
        tw.convert(tensor, framework.name, dtype="int8")  # compiles
        gpu.stall(reader)
        result = tw.convert(tensor, framework.name, dtype="int8")
    gpu.fill(framework.address(value), 2, SIZE, writer)
    gpu.finish(writer)
    assert (gpu.read(framework.address(result), SIZE, reader) == 1).all()


def test_a_write_waits_for_a_reader_and_readers_do_not_wait_for_each_other(framework):
    tensor, seen = tw.zeros(SIZE, "uint8", device="cuda"), gpu.Memory(SIZE)
    (first, slow), (second, quick) = framework.stream(), framework.stream()
    with framework.on(first):
        tw.convert(tensor, framework.name, will_not_write=True)
    ones = tw.as_tensor(np.ones(SIZE, np.uint8)).to("cuda")
    with gpu.paused(slow):
        gpu.call(cu.cuMemcpyDtoDAsync, seen.address, tensor.address, SIZE, slow)
        with framework.on(second):
            tw.convert(tensor, framework.name, will_not_write=True)
        assert not gpu.read(tensor.address, SIZE, quick).any()
        ones.copy_to(tensor)
    assert gpu.read(tensor.address, SIZE, tensor.stream).all()
    assert not gpu.read(seen.address, SIZE, slow).any()
    seen.free()


def test_a_write_is_finished_for_an_owner_whose_stream_is_unknown():
    memory, other = gpu.Memory(SIZE), gpu.Stream()
    ones = tw.as_tensor(np.ones(SIZE, np.uint8)).to("cuda")
    gpu.stall(ones.stream)
    ones.copy_to(tw.Tensor.wrap(memory.address, INFO, device="cuda"))
    assert (gpu.read(memory.address, SIZE, other.ptr) == 1).all()
    memory.free()


@pytest.mark.parametrize("kind", ["capsule", "interface", *gpu.FRAMEWORKS])
def test_memory_is_released_only_when_its_consumers_stream_is_done(kind, driver):
    memory, own, released = gpu.Memory(SIZE), gpu.Stream(), threading.Event()
    tensor = tw.Tensor.wrap(memory.address, INFO, device="cuda", stream=own, release=lambda _: released.set())
    if kind in gpu.FRAMEWORKS:
        framework = gpu.FRAMEWORKS[kind]()
        stream, handle = framework.stream()
        with framework.on(stream):
            held = tw.convert(tensor, kind)
    else:
        stream = gpu.Stream()
        handle = stream.ptr
        held = tensor.__dlpack__(stream=handle) if kind == "capsule" else tensor.__cuda_array_interface__
    with gpu.paused(handle):
        gpu.fill(memory.address, 1, SIZE, handle)
        del tensor, held
        assert not released.wait(0.05)
    assert released.wait(10)
    memory.free()


def test_a_frameworks_memory_is_not_reused_while_another_stream_reads_it(framework):
    reader, seen = gpu.Stream(), gpu.Memory(SIZE)
    value = framework.empty(SIZE)
    gpu.fill(framework.address(value), 1, SIZE, 1)
    tensor = tw.from_dlpack(value, stream=reader)
    assert tensor.stream == reader.ptr
    with gpu.paused(reader.ptr):
        gpu.call(cu.cuMemcpyDtoDAsync, seen.address, tensor.address, SIZE, reader.ptr)
        del value, tensor
        successor = framework.empty(SIZE)
        gpu.fill(framework.address(successor), 2, SIZE, 1)
        gpu.finish(1)
    assert (gpu.read(seen.address, SIZE, reader.ptr) == 1).all()
    seen.free()


def test_our_memory_is_kept_for_a_stream_that_a_framework_switched_to(framework):
    side, seen = gpu.Stream(), gpu.Memory(SIZE)
    value = tw.convert(tw.as_tensor(np.ones(SIZE, np.uint8)).to("cuda"), framework.name)
    gpu.finish(1)
    with gpu.paused(side.ptr):
        gpu.call(cu.cuMemcpyDtoDAsync, seen.address, framework.address(value), SIZE, side.ptr)
        del value
        tw.zeros(SIZE, "uint8", device="cuda").to_host()
    assert (gpu.read(seen.address, SIZE, side.ptr) == 1).all()
    seen.free()


def test_streams_may_come_and_go_while_a_tensor_lives(framework):
    tensor = tw.zeros(SIZE, "uint8", device="cuda")
    for byte in range(40):
        stream, handle = framework.stream()
        with framework.on(stream):
            gpu.fill(framework.address(tw.convert(tensor, framework.name)) + byte, byte, 1, handle)
        bare = gpu.Stream()
        tensor.__dlpack__(stream=bare.ptr)
        del stream, bare
    gc.collect()
    assert tensor.to_host().tolist()[:40] == list(range(40))


def test_threads_share_one_tensor_on_streams_of_their_own(framework):
    values = np.arange(SIZE, dtype=np.float32)
    tensor, results = tw.as_tensor(values).to("cuda"), []

    def work(stream):
        with framework.on(stream):
            for _ in range(20):
                there = tw.convert(tensor, framework.name, dtype="int32")
                results.append(tw.convert(there, "numpy", device="cpu").tolist() == values.tolist())

    threads = [threading.Thread(target=work, args=(framework.stream()[0],)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 80


@pytest.mark.parametrize("use", ["cast", "share"])
def test_a_source_is_kept_when_it_is_used_under_another_stream_than_it_was_made_on(framework, use):
    other = (
        framework if use == "cast" else gpu.FRAMEWORKS[{"torch": "cupy", "cupy": "torch"}[framework.name]]()
    )
    value, seen = framework.empty(SIZE), gpu.Memory(SIZE)
    gpu.fill(framework.address(value), 1, SIZE, 1)
    gpu.finish(1)
    stream, handle = framework.stream()
    with framework.on(stream):
        tw.cast(value, "int8")  # compiles, and fills the allocator's cache
    with gpu.paused(handle):
        with framework.on(stream), other.on(other.adopt_stream(handle)) if use != "cast" else nullcontext():
            result = tw.cast(value, "int8") if use == "cast" else tw.convert(value, other.name)
        gpu.call(cu.cuMemcpyDtoDAsync, seen.address, other.address(result), SIZE, handle)
        del value, result
    successor = framework.empty(SIZE)
    gpu.fill(framework.address(successor), 2, SIZE, 1)
    gpu.finish(1)
    assert (gpu.read(seen.address, SIZE, handle) == 1).all()
    seen.free()


@pytest.mark.parametrize("is_pytorchs", [True, False])
def test_pytorch_is_trusted_to_keep_only_its_own_memory(is_pytorchs, monkeypatch):
    """Its allocator accepts record_stream for memory that it does not own, and does nothing."""
    import torch

    from tensorway.adapters.torch.streams import tracked

    memory, side, released = gpu.Memory(SIZE), gpu.Stream(), threading.Event()
    current = SimpleNamespace(cuda_stream=side.ptr, stream_id=3)
    twin = torch.ones(1) if is_pytorchs else torch.from_dlpack(np.ones(1))
    value = SimpleNamespace(untyped_storage=twin.untyped_storage, record_stream=lambda _: None)
    storage = _native.borrow_storage(memory.address, SIZE, (2, 0), False, None, released.set)
    with monkeypatch.context() as patched:
        patched.setattr(torch.cuda, "current_stream", lambda _: current)
        tensor = tracked(_native.to_tensor(_native.whole(storage)), value)
    tensor.clone()  # starts the pool
    with gpu.paused(side.ptr):
        tensor.clone()
        del tensor, storage
        assert released.wait(0.05) == is_pytorchs
    assert released.wait(10)
    memory.free()


def test_part_of_a_tensor_that_is_taken_as_a_buffer_keeps_its_stream():
    stream = gpu.Stream()
    whole = tw.from_dlpack(tw.zeros(2 * SIZE, "uint8", device="cuda"), stream=stream)
    gpu.stall(stream.ptr)
    gpu.fill(whole.address, 7, 2 * SIZE, stream.ptr)
    part = tw.Tensor.from_buffer(INFO, whole[SIZE:])
    assert (part.stream, part.buffer.size, set(part.to_host().tolist())) == (stream.ptr, SIZE, {7})


def test_a_borrowed_stream_may_be_destroyed_once_its_user_is_gone(framework):
    tensor, stream = tw.zeros(SIZE, "uint8", device="cuda"), gpu.Stream()
    assert tw.from_dlpack(tensor, stream=stream.ptr).stream == stream.ptr
    with framework.on(framework.adopt_stream(stream.ptr)):
        tw.convert(tensor, framework.name)
    del stream
    assert (tensor.stream, tensor.to_host().numpy().any()) == (1, False)


@pytest.mark.parametrize("way", ["capsule", "address", "interface"])
def test_memory_that_comes_back_is_ready_on_the_stream_that_it_comes_with(way):
    tensor, stream = tw.zeros(SIZE, "uint8", device="cuda"), gpu.Stream()
    capsule = tensor.__dlpack__(stream=stream.ptr)
    gpu.stall(stream.ptr)
    gpu.fill(tensor.address, 7, SIZE, stream.ptr)
    back = {
        "capsule": lambda: tw.from_dlpack(capsule, stream=stream.ptr),
        "address": lambda: tw.Tensor.wrap(
            tensor.address, INFO, device="cuda", owner=tensor.buffer, stream=stream.ptr
        ),
        "interface": lambda: tw.as_tensor(Interface(tensor.address, stream.ptr)),
    }[way]()
    assert (back.stream, set(back.to_host().tolist())) == (stream.ptr, {7})


def test_a_write_waits_for_a_reader_whose_stream_has_no_name():
    tensor, stream, seen = tw.as_tensor(np.ones(SIZE, np.uint8)).to("cuda"), gpu.Stream(), gpu.Memory(SIZE)
    tw.zeros(SIZE, "uint8", device="cuda").set_zero()  # compiles
    tensor.__dlpack__(stream=stream.ptr)
    gpu.stall(stream.ptr)
    gpu.call(cu.cuMemcpyDtoDAsync, seen.address, tensor.address, SIZE, stream.ptr)
    tensor.set_zero()
    assert gpu.read(seen.address, SIZE, stream.ptr).all()
    seen.free()


def test_a_busy_stream_holds_up_only_its_own_memory():
    memory, streams_, released = (
        gpu.Memory(SIZE),
        (gpu.Stream(), gpu.Stream()),
        (threading.Event(), threading.Event()),
    )
    with gpu.paused(streams_[0].ptr):
        for stream, event in zip(streams_, released, strict=True):
            tensor = tw.Tensor.wrap(
                memory.address, INFO, device="cuda", stream=stream, release=lambda _, e=event: e.set()
            )
            tensor.__dlpack__(stream=stream.ptr)
            del tensor
        assert released[1].wait(5)
        assert not released[0].is_set()
    assert released[0].wait(5)
    memory.free()


def test_the_process_exits_cleanly_while_memory_is_being_released():
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "tests")!r})
        import torch, tensorway as tw
        from support import simulator
        {"simulator.install()" if gpu.is_simulated() else ""}
        memory = tw.zeros(4, device="cuda")
        address, info = memory.address, memory.info
        tensors = [tw.Tensor.wrap(address, info, device="cuda", owner=torch.ones(1)) for _ in range(2000)]
        for tensor in tensors:
            tensor.__dlpack__(stream=-1)
        del tensors
        print("done")
    """
    assert run_python(code) == "done"
