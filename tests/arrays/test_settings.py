"""Each `config` block has its own settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpucluster import config
from gpucluster._arrays.settings import settings
from gpucluster._arrays.threads import map_parallel


@pytest.fixture(autouse=True)
def restore_defaults():
    yield
    config(memory="auto", threads="auto")


def test_blocks_that_exit_out_of_order_keep_their_own_settings():
    def hold(**values):
        with config(**values):
            yield

    first = hold(memory=1000, threads=3)
    second = hold(memory=2000)
    next(first)
    next(second)
    first.close()
    assert (settings.memory, settings.threads) == (2000, None)
    second.close()
    assert settings.memory is None


def test_blocks_in_two_threads_do_not_interact():
    barrier = threading.Barrier(2, timeout=30)

    def read_in_block(memory):
        with config(memory=memory):
            barrier.wait()
            value = settings.memory
            barrier.wait()
        barrier.wait()
        return value, settings.memory

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read_in_block, [1000, 2000])) == [(1000, None), (2000, None)]


def test_a_process_wide_change_reaches_other_threads_and_outlives_a_block():
    with config(memory=1000), ThreadPoolExecutor(1) as pool:
        pool.submit(config, memory=5000).result()
        assert settings.memory == 1000
    assert settings.memory == 5000


def test_many_process_wide_changes_keep_the_earliest():
    config(threads=3)
    for memory in range(1, 200):
        config(memory=memory)
    assert (settings.threads, settings.memory) == (3, 199)


def test_a_blocks_settings_reach_the_thread_pool():
    barrier = threading.Barrier(2, timeout=30)

    def read_memory():
        barrier.wait()
        return settings.memory

    with config(memory=1000, threads=2):
        assert map_parallel(read_memory, [(), ()]) == [1000, 1000]
