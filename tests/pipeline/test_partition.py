"""Shards that start at any time agree on who compiles what."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wheelkiln.fetch.servers import open_server
from wheelkiln.pipeline.partition import Partition, Partitions
from wheelkiln.store.shared import SharedFolder
from wheelkiln.system.errors import KilnError

SECONDS = {"a": 9.0, "b": 5.0, "c": 4.0, "d": 1.0}


@pytest.fixture
def partitions(host, tmp_path):
    return Partitions(SharedFolder(tmp_path / "share"), host.cache)


@given(st.dictionaries(st.integers(0, 99).map(str), st.floats(0.1, 900), max_size=40), st.integers(1, 9))
def test_no_shard_exceeds_an_even_share_by_more_than_its_shortest_file(seconds, count):
    partition = Partition.balanced(seconds, count)
    assert partition.shards == Partition.balanced(dict(reversed(seconds.items())), count).shards
    assert partition.shards.keys() == seconds.keys()
    assert 1 <= partition.shard_of("was cached") <= count
    for number in set(partition.shards.values()):
        own = [seconds[name] for name in seconds if partition.shard_of(name) == number]
        assert number <= count and sum(own) - min(own) <= sum(seconds.values()) / count + 1e-6


def test_a_later_shard_takes_the_first_ones_partition(partitions):
    first = partitions.agree(["one", "two"], 2, lambda: SECONDS)
    assert first.shards == {"a": 1, "b": 2, "c": 2, "d": 1}
    assert partitions.agree(["two", "one"], 2, lambda: {"b": 50.0}) == first
    assert partitions.last_of("two") == first
    assert partitions.agree(["one", "two"], 3, lambda: SECONDS).count == 3


def test_so_does_one_that_was_still_looking_when_the_first_began_to_upload(partitions):
    def overtaken():
        partitions.agree(["one"], 2, lambda: SECONDS)
        return {"b": 5.0, "c": 4.0}

    assert partitions.agree(["one"], 2, overtaken) == Partition.balanced(SECONDS, 2)


@pytest.mark.parametrize("text", ["", "[]", '{"count": 0, "shards": {}}', '{"count": 2, "shards": {"a": 3}}'])
def test_a_damaged_partition_is_not_replaced_by_another(partitions, tmp_path, text):
    partitions.agree(["one"], 2, lambda: SECONDS)
    for file in (tmp_path / "share").rglob("*.json"):
        file.write_text(text)
    with pytest.raises(KilnError, match=r"shards/\w+.json is damaged"):
        partitions.agree(["one"], 2, lambda: SECONDS)


@pytest.mark.slow
def test_servers_keep_a_partition_too(place, host):
    on_server = Partitions(open_server(place.address), host.cache)
    assert on_server.agree(["one"], 2, lambda: SECONDS) == on_server.agree(["one"], 2, dict)
