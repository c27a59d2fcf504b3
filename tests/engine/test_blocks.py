import random

from draftwire_engine.cache.blocks import BLOCK_SLOTS, BlockAllocator, BlockTable

TOKENS = list(range(50))


def cached(allocator, token_ids, salt="", computed=None):
    """Runs a sequence through, and returns how much of it was found in the cache."""
    table = BlockTable(salt)
    assert allocator.open(table, token_ids)
    found = table.computed
    allocator.commit(table, token_ids, len(token_ids) if computed is None else computed)
    allocator.close(table)
    return found


def test_only_an_equal_prefix_with_an_equal_salt_is_reused():
    allocator = BlockAllocator(32)
    assert cached(allocator, TOKENS, "a") == 0
    assert cached(allocator, TOKENS, "a") == 48
    assert cached(allocator, TOKENS, "b") == 0
    assert cached(allocator, [*TOKENS[:20], 99, *TOKENS[21:]], "a") == 16
    assert cached(allocator, [99, *TOKENS[1:]], "a") == 0
    assert cached(allocator, TOKENS[:48], "a") == 32  # the last token must run


def test_blocks_that_were_not_computed_are_not_shared():
    allocator = BlockAllocator(8)
    cached(allocator, TOKENS, computed=31)
    assert cached(allocator, TOKENS) == 16


def test_a_prefix_is_evicted_from_its_end():
    allocator = BlockAllocator(4)
    cached(allocator, TOKENS)
    cached(allocator, [7] * 20)
    assert cached(allocator, TOKENS) == 32


def test_a_prefix_that_was_computed_again_is_kept_as_long_as_what_follows_it():
    allocator = BlockAllocator(6)
    cached(allocator, TOKENS[:17])
    table = BlockTable()
    assert allocator.open(table, TOKENS, hits=0)
    allocator.commit(table, TOKENS, len(TOKENS))
    allocator.close(table)
    cached(allocator, [7] * 60)
    assert cached(allocator, TOKENS) == 32


def test_random_use_loses_no_block_and_never_shares_the_wrong_contents():
    for seed in range(30):
        rng = random.Random(seed)
        allocator = BlockAllocator(12)
        live = {}
        contents = {}
        hits = 0
        for _ in range(300):
            action = rng.random()
            if action < 0.35 or not live:
                table = BlockTable(rng.choice("ab"))
                tokens = [token for _ in range(4) for token in [rng.randint(0, 1)] * 16][
                    : rng.randint(1, 64)
                ]
                if allocator.open(table, tokens, headroom=rng.randint(0, 1)):
                    live[table] = tokens
                    for index in range(table.computed // BLOCK_SLOTS):
                        hits += 1
                        assert contents[table.blocks[index]] == (
                            table.salt,
                            tokens[: (index + 1) * BLOCK_SLOTS],
                        )
            elif action < 0.75:
                table, tokens = rng.choice(list(live.items()))
                tokens += [rng.randint(0, 1)] * rng.randint(0, 9)
                if allocator.grow(table, len(tokens) + rng.randint(0, 20)):
                    for index in range(table.computed // BLOCK_SLOTS, len(table.blocks)):
                        contents[table.blocks[index]] = (
                            table.salt,
                            tokens[: (index + 1) * BLOCK_SLOTS],
                        )
                    allocator.commit(table, tokens, len(tokens))
                    allocator.shrink(table, len(tokens))
            else:
                table = rng.choice(list(live))
                allocator.close(table)
                del live[table]
            allocator.check_integrity(live)
        assert hits
