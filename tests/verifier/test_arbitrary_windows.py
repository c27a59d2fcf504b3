"""Whatever a drafter sends is refused by name or is harmless."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.errors import InvalidFieldError
from draftwire.v1.verifier_pb2 import Window
from tests.support.bench import Bench
from tests.support.tiny import PROMPT, VOCABULARY

OPTIONS = {"seed": 3, "ignore_eos": True, "frequency_penalty": 0.3}
LENGTH = 30
INT32 = st.integers(-(2**31), 2**31 - 1)


@pytest.fixture(scope="module")
def tight(target):
    return Bench(target, cache_size=5 * 8192, max_wait=0)


@pytest.fixture(scope="module")
def sequence(oracle):
    return PROMPT + oracle.generate(PROMPT, LENGTH, **OPTIONS)


@st.composite
def windows(draw, sequence, committed):
    """Mostly well formed and partly right, so that they get far; then bent or scrambled."""
    window = Window(position=max(0, committed - draw(st.integers(0, 3))))
    depths = []
    for node in range(draw(st.integers(0, 12))):
        parent = draw(st.just(node - 1) | st.integers(-1, node - 1))
        depths.append(depths[parent] + 1 if parent >= 0 else 0)
        right = sequence[min(window.position + depths[-1], len(sequence) - 1)]
        window.token_ids.append(draw(st.just(right) | st.integers(0, VOCABULARY - 1)))
        window.parents.append(parent)
        window.confidences.append(draw(st.floats(0, 1, width=32)))
    bent = st.one_of(
        st.builds(Window, position=INT32),
        st.builds(
            Window, token_ids=st.lists(INT32, max_size=1), parents=st.lists(INT32, max_size=1)
        ),
        st.builds(Window, confidences=st.lists(st.floats(width=32), max_size=1)),
        st.builds(Window, max_wait=st.fixed_dictionaries({"seconds": INT32, "nanos": INT32})),
    ).map(Window.SerializeToString)
    tail = draw(st.just(b"") | st.just(b"") | bent | st.binary(max_size=6))
    try:
        return Window.FromString(window.SerializeToString() + tail)
    except DecodeError:
        return window


@settings(max_examples=60)
@given(st.data())
def test_no_sequence_of_windows_changes_the_output_or_leaks_a_block(tight, sequence, data):
    limits = st.sampled_from([None, 0, 2, 256])
    runs = [
        tight.submit(PROMPT, max_tokens=LENGTH, max_draft_tokens=data.draw(limits), **OPTIONS)
        for _ in range(3)
    ]
    refusals = set()
    try:
        for _ in range(12):
            for run in data.draw(st.lists(st.sampled_from(runs), max_size=3)):
                window = data.draw(windows(sequence, run.length))
                try:
                    tight.offer(run, window)
                except InvalidFieldError as error:
                    refusals.add(str(error).partition(".")[0])
            tight.step()
    finally:
        tight.finish()
    assert refusals <= {"window"}
    assert all(PROMPT + run.output == sequence for run in runs)
    assert (
        tight.scheduler.tables.allocator.available == tight.scheduler.tables.allocator.block_count
    )
