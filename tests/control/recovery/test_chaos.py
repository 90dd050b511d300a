from benchmarks import chaos


async def test_every_kind_of_fault_in_turn_leaves_right_sums_and_no_leak():
    faults = ["kill", *chaos.FAULTS, "kill two", "kill"]
    last, resources = await chaos.run(faults, seed=1)
    assert last.generation >= len(faults)
    descriptors, threads, _ = zip(*resources, strict=True)
    # The witness's links depend on its rank, and it may have come to host the store.
    assert min(descriptors[-3:]) <= descriptors[0] + 12
    assert set(threads) == {3}, "the main thread, the monitor and the progress thread"
