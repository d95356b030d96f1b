"""What ranks find out about their hosts and GPUs, as launchers really start them."""

import dataclasses
import os
import resource
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import anyshard
from anyshard.comm import handles, placement, world
from anyshard.config.parallel import ParallelConfig
from anyshard.layout.grid import Layout
from anyshard.state.pinned import pack_into_slabs
from anyshard.training.start import hardware_of

GIB = 1 << 30


def with_pretended_gpus():
    """Each case gives the GPUs that a rank sees by their UUIDs, and the variables that its launcher leaves out."""
    rank, environment, found = dist.get_rank(), dict(os.environ), {}
    cases = {
        "bound by srun": ([f"gpu-{rank}"], ()),
        "shared": (["gpu-0"], ()),
        "no local rank": (["gpu-0", "gpu-1"], ("LOCAL_RANK", "LOCAL_WORLD_SIZE")),
    }
    torch.cuda.set_device = lambda device: None
    for name, (uuids, unset) in cases.items():
        os.environ.update(environment)
        for variable in unset:
            del os.environ[variable]
        torch.cuda.device_count = lambda uuids=uuids: len(uuids)
        torch.cuda.get_device_properties = lambda d, u=uuids: SimpleNamespace(uuid=u[d.index], total_memory=80 * GIB)
        job = world.World(ParallelConfig())
        found[name] = job.device.index, job.backend, hardware_of(job).memory_per_rank // GIB, len(job.warnings)
    return found


def test_gpus_count_as_shared_only_if_two_ranks_have_the_same_one():
    assert anyshard.spawn(with_pretended_gpus, 2)[1] == {
        "bound by srun": (0, "nccl", 80, 0),
        "shared": (0, "gloo", 40, 1),
        "no local rank": (1, "nccl", 80, 0),
    }


def filled_under_bitwise():
    torch.cuda.set_device, torch.cuda.device_count = lambda device: None, lambda: 1
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="gpu-0")
    world.World(ParallelConfig(bitwise=True))
    # A block this large comes straight from the kernel, as zeros.
    return torch.are_deterministic_algorithms_enabled(), bool(torch.empty(1 << 24).isnan().any())


def test_deterministic_kernels_come_without_a_pass_over_every_new_tensor():
    assert anyshard.spawn(filled_under_bitwise, 1) == [(True, False)]


def look_around():
    rank = dist.get_rank()
    os.environ.pop("OMP_NUM_THREADS", None)
    os.sched_getaffinity = lambda _: set(range(4 * rank, 4 * rank + 4))
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    job = world.World(ParallelConfig(nproc_per_node=8))
    mesh, bound, real = job.mesh(Layout(dp=2)), [], dist.new_group
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    dist.new_group = lambda *arguments: bound.append(dist.group.WORLD.bound_device_id) or real(*arguments)
    handles.new_handle([0, 1], job.timeout, "gloo")
    return {
        "threads": torch.get_num_threads(),
        "sockets": resource.getrlimit(resource.RLIMIT_NOFILE)[0] == hard,
        "one group of all": mesh.world is mesh.host is job.host,
        "warned": "--nproc-per-node 8 has no effect" in job.warnings[0],
        "no split of NCCL": bound == [None] and dist.group.WORLD.bound_device_id is not None,
        **uneven_collectives(dataclasses.replace(job.host, backend="nccl")),
    }


def uneven_collectives(ranks):
    """gloo runs the calls that NCCL would get."""
    dist.batch_isend_irecv = None
    values = torch.arange(10.0).view(5, 2)
    tensor, own = values * (ranks.rank + 1), ranks.spans(5)[ranks.rank]
    ranks.start_reduce_scatter(tensor)()
    scattered = torch.equal(tensor[own.start : own.stop], 3 * values[own.start : own.stop])
    ranks.start_all_gather(tensor)()
    return {"padded": scattered and torch.equal(tensor, 3 * values)}


def test_ranks_keep_their_own_cores_and_spare_sockets():
    for found in anyshard.spawn(look_around, 2):
        assert found == dict.fromkeys(found, True) | {"threads": 4}


def abort_while_another_hangs():
    dist.barrier()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    time.sleep(999 if dist.get_rank() else 1)
    signal.raise_signal(signal.SIGABRT)


def test_a_rank_that_nccl_aborts_does_not_take_the_blame_for_the_one_it_waited_for():
    with pytest.raises(anyshard.AnyshardError, match=r"^rank 1 is stuck in abort_while.*rank 0 was killed by SIGABRT"):
        anyshard.spawn(abort_while_another_hangs, 2)


@given(st.lists(st.integers(0, 1 << 29), max_size=80))
def test_slabs_are_powers_of_two_and_no_two_blocks_overlap(sizes):
    slabs, places = pack_into_slabs(sizes)
    assert all(size.bit_count() == 1 for size in slabs)
    ends = dict.fromkeys(range(len(slabs)), 0)
    for (slab, start), size in sorted(zip(places, sizes)):
        assert ends[slab] <= start <= slabs[slab] - size
        ends[slab] = start + size


def test_slabs_waste_little_where_each_block_alone_would_waste_half():
    sizes = [(1 << 26) + 64] * 300
    assert sum(pack_into_slabs(sizes)[0]) < 1.1 * sum(sizes)


@pytest.mark.parametrize("route", ["127.0.1.1", "198.18.0.2"], ids=["the master's host", "another host"])
def test_gloo_listens_where_the_master_is_reached_though_its_name_means_loopback_there(monkeypatch, route):
    store, interfaces = dist.HashStore(), {"198.18.0.1": "eth-master", "198.18.0.2": "eth-other", "127.0.1.1": "lo"}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(placement, "interface_with", interfaces.get)
    monkeypatch.setattr(placement.socket, "gethostbyname", lambda name: "198.18.0.1")
    for address in dict.fromkeys(["198.18.0.2", route]):
        os.environ.clear()
        monkeypatch.setattr(placement, "address_towards", lambda name, address=address: address)
        placement.choose_interface(store, "node1", 2, timedelta(seconds=5))
    assert os.environ["GLOO_SOCKET_IFNAME"] == ("eth-other" if route == "198.18.0.2" else "eth-master")
