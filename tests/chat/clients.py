"""The official clients, pointed at a draft service. They check each reply against their own types."""

import anthropic
import openai

STRICT = {"max_retries": 0, "_strict_response_validation": True}


def openai_client(draft, key="unused"):
    return openai.AsyncOpenAI(base_url=f"http://{draft.http_address}/v1", api_key=key, **STRICT)


def anthropic_client(draft, key="unused"):
    return anthropic.AsyncAnthropic(base_url=f"http://{draft.http_address}", api_key=key, **STRICT)
