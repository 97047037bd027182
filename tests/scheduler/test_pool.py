"""The block pool, against a plain model of who holds what."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from vllm.cache.pool import BlockPool

BLOCKS = 5
hashes = st.sampled_from([bytes([i]) for i in range(7)])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.ref_counts, self.contents = BlockPool(BLOCKS), Counter(), {}

    @precondition(lambda self: len(self.ref_counts) < BLOCKS)
    @rule(block_hash=hashes, cached=st.booleans())
    def write(self, block_hash, cached):
        block = self.pool.allocate()
        assert 1 <= block <= BLOCKS
        assert block not in self.ref_counts
        self.ref_counts[block], self.contents[block] = 1, block_hash
        if cached:
            self.pool.cache_block(block, block_hash)
            assert self.pool.find(block_hash) is not None

    @rule(block_hash=hashes)
    def reuse(self, block_hash):
        if (block := self.pool.find(block_hash)) is not None:
            assert self.contents[block] == block_hash
            self.pool.share(block)
            self.ref_counts[block] += 1

    @precondition(lambda self: self.ref_counts)
    @rule(data=st.data())
    def release(self, data):
        block = data.draw(st.sampled_from(sorted(self.ref_counts)))
        self.pool.release(block)
        self.ref_counts -= Counter([block])

    @rule()
    def evict_all(self):
        self.pool.evict_all()
        assert all(self.pool.find(block_hash) is None for block_hash in self.contents.values())

    @invariant()
    def no_block_is_lost(self):
        assert self.pool.num_free == BLOCKS - len(self.ref_counts)


TestPool = PoolMachine.TestCase
TestPool.settings = settings(max_examples=60, derandomize=True, deadline=None)


def test_the_longest_idle_block_is_overwritten_first():
    pool = BlockPool(3)
    blocks = {block_hash: pool.allocate() for block_hash in (b"a", b"b", b"c")}
    for block_hash in b"b", b"a", b"c":
        pool.cache_block(blocks[block_hash], block_hash)
        pool.release(blocks[block_hash])
    pool.share(blocks[b"b"])
    pool.release(blocks[b"b"])
    assert [pool.allocate() for _ in range(3)] == [
        blocks[block_hash] for block_hash in (b"a", b"c", b"b")
    ]
