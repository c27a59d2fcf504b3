"""OpenAI's request bodies. A field that is not declared here is refused by name, unless it is null."""

from __future__ import annotations

import functools
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    model_validator,
)

from draftwire_serving.options import MAX_BIASED_IDS, MAX_TOP_LOGPROBS, check_count

MAX_CHOICES = 128

# No field has a longer name. An error quotes no more of an unknown one.
_MAX_NAME_LENGTH = 128

JsonObject = dict[str, Any]
T = TypeVar("T")
# By default, pydantic makes an error for every bad item, and a body can have millions.
Items = Annotated[list[T], Field(fail_fast=True)]


@functools.cache
def _names_of(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class StrictModel(BaseModel):
    """An object that refuses unknown fields, and treats a null as an absent field."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _relevant_fields(cls, given: Any) -> Any:
        """Drops nulls, and all unknown fields but the first, which is enough for an error."""
        if not isinstance(given, dict):
            return given
        known = _names_of(cls)
        present = (name for name, value in given.items() if value is not None)
        unknown = next((name for name in present if name not in known), None)
        fields = {name: given[name] for name in known if given.get(name) is not None}
        return fields if unknown is None else {unknown[:_MAX_NAME_LENGTH]: True, **fields}


class LenientModel(StrictModel):
    """An object that ignores unknown fields.

    Applications send replies back as they got them, with whatever their client added.
    """

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientModel):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[TextPart], BeforeValidator(_as_parts)]


def text_of(content: list[TextPart]) -> str:
    return "\n".join(part.text for part in content)


class FunctionCall(LenientModel):
    name: str
    arguments: str | JsonObject = ""


class ToolCall(LenientModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(LenientModel):
    role: str
    content: Content = []
    name: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    refusal: str = ""
    # These are declared so that they are refused rather than ignored.
    audio: None = None
    function_call: None = None


class NamedSchema(StrictModel):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: JsonObject = Field({}, alias="schema")


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(StrictModel):
    """vLLM's `structured_outputs` extension."""

    schema_: str | JsonObject | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None


class Prediction(StrictModel):
    type: Literal["content"] = "content"
    content: Content

    def opening(self, length: int) -> str:
        """Returns about the first `length` characters, without joining the rest."""
        texts = []
        for part in self.content:
            if length <= 0:
                break
            texts.append(part.text[:length])
            length -= len(part.text)
        return "\n".join(texts)


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict):
        check_count("logit_bias", len(biases), MAX_BIASED_IDS)
    return biases


class GenerationBody(StrictModel):
    """The fields that chat completions and text completions share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | Items[str] = []
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    # Extensions, under vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None
    cache_salt: str | None = None
    max_draft_tokens: int | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    # vLLM's switches, accepted only with the value that changes nothing.
    best_of: int | None = None
    priority: Literal[0] = 0
    bad_words: Items[str] = Field([], max_length=0)
    spaces_between_special_tokens: Literal[True] = True
    return_token_ids: Literal[False] = False
    return_tokens_as_token_ids: Literal[False] = False
    use_beam_search: Literal[False] = False
    include_stop_str_in_output: Literal[False] = False
    skip_special_tokens: Literal[True] = True
    # Accepted with any value, since they cannot change the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    request_id: Any = None
    guided_decoding_backend: Any = None
    # It applies only to beam search.
    length_penalty: Any = None


class ToolName(LenientModel):
    name: str


class NamedTool(StrictModel):
    type: Literal["function"] = "function"
    function: ToolName


class ChatBody(GenerationBody):
    """The body of `/v1/chat/completions`."""

    messages: Items[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: Items[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    documents: Items[JsonObject] = []
    # Accepted only with the value that changes nothing.
    modalities: Items[Literal["text"]] = []
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False
    add_special_tokens: Literal[False] = False
    include_reasoning: Literal[True] = True
    echo: Literal[False] = False


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    # Accepted only with the value that changes nothing.
    suffix: Literal[""] = ""
    add_special_tokens: Literal[True] = True

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def only_echoes(self) -> bool:
        """Whether the reply is the prompt alone, which is how some harnesses score a text."""
        return self.echo and self.max_tokens == 0
