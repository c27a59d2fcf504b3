"""Downloaded pairs against transformers' own greedy decoding in float32."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.services import serve

QUESTIONS = ["Why is the sky blue?", "Repeat this exactly: 안녕하세요 🌍 and then say goodbye."]


@pytest.mark.parametrize(
    ("target_name", "draft_name", "prompts"),
    [
        (
            "openai-community/gpt2",
            "distilbert/distilgpt2",
            ["The old lighthouse keeper", "def add(a, b):"],
        ),
        (
            "HuggingFaceTB/SmolLM2-360M-Instruct",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [[{"role": "user", "content": question}] for question in QUESTIONS],
        ),
    ],
)
@pytest.mark.timeout(900)  # a first run downloads them
async def test_greedy_ids_and_text_equal_stock(target_name, draft_name, prompts):
    async with serve(target_name, draft_name, cache_size=64 << 20) as services:
        replies = {
            size: await asyncio.gather(
                *(
                    services.client.generate(p, temperature=0, max_tokens=32, max_draft_tokens=size)
                    for p in prompts
                )
            )
            for size in (0, 4, None)
        }
    tokenizer = AutoTokenizer.from_pretrained(target_name)
    stock = AutoModelForCausalLM.from_pretrained(target_name, dtype=torch.float32)
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str):
            inputs = tokenizer(prompt, return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
        prompt_ids = inputs["input_ids"][0].tolist()
        expected = stock.generate(**inputs, do_sample=False, max_new_tokens=32)[
            0, len(prompt_ids) :
        ].tolist()
        for reply in (own[index] for own in replies.values()):
            assert (reply.start.prompt_token_ids, reply.token_ids) == (prompt_ids, expected)
            assert reply.text == tokenizer.decode(
                expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        assert replies[4][index].finish.accepted_tokens > len(expected) / 3
