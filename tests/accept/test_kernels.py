"""What only the GPU kernels have: chunks, wide loads, far rows, and memory that they must stay inside."""

import pytest
import torch

from draftwire_accept import AcceptRequest, SamplingParams
from draftwire_accept.backends import agree
from draftwire_accept.gpu import MAX_VOCABULARY
from draftwire_accept.reference import ReferenceBackend
from draftwire_engine.memory import huge_pages

pytestmark = pytest.mark.parametrize(
    "backend", ["hip-64", pytest.param("device", marks=pytest.mark.gpu)], indirect=True
)
EVERYTHING = {"top_k": 3000, "top_p": 0.9, "min_p": 1e-6, "presence_penalty": 1, "top_logprobs": 5}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_largest_vocabularies_equal_the_reference(backend, dtype):
    vocabulary = 262_144 + (dtype == torch.bfloat16)
    logits = (3 * torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(1))).to(dtype)
    requests = [
        AcceptRequest(
            SamplingParams(seed=7, **EVERYTHING), [int(logits.argmax()), vocabulary - 1], 0
        )
    ]
    assert agree(backend.accept(logits, requests), ReferenceBackend().accept(logits, requests))


def test_a_row_past_two_to_the_31st_element_is_found(backend):
    stride = 2**31 + 8
    memory = huge_pages(2 * (stride + 64)).view(torch.bfloat16)  # untouched pages cost nothing
    logits = memory.as_strided((2, 64), (stride, 1))
    logits[0, 5] = logits[1, 47] = 1
    outcomes = backend.accept(
        logits, [AcceptRequest(SamplingParams(temperature=0), [0], 1, [5], [-1])]
    )
    assert outcomes[0].token_ids == [5, 47]


def test_a_vocabulary_past_the_limit_is_refused(backend):
    with pytest.raises(ValueError, match=f"takes {MAX_VOCABULARY} tokens"):
        backend.accept(
            torch.zeros(1, MAX_VOCABULARY + 1), [AcceptRequest(SamplingParams(), [0], 1)]
        )
