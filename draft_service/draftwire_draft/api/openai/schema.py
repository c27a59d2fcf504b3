"""OpenAI's request bodies. A field that is not declared here is refused by name, unless it is null."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field, StrictInt

from draftwire_draft.api.json_models import Items, JsonObject, LenientModel, StrictModel
from draftwire_serving.options import MAX_BIASED_IDS, MAX_TOP_LOGPROBS, check_count

MAX_CHOICES = 128
# As `thinking_token_budget`, this means no limit.
NO_BUDGET = -1

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class HasText(Protocol):
    text: str


class TextPart(LenientModel):
    type: Literal["text"]
    text: str


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[TextPart], BeforeValidator(as_parts)]


def text_of(content: Iterable[HasText]) -> str:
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
    grammar: str | None = None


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


class ModelBody(StrictModel):
    """Any request's body. An empty `model` is the default one."""

    model: str = ""


class SamplingBody(ModelBody):
    """The fields that every route which generates takes."""

    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_few_biases)] | None = None
    # Extensions, under vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None
    bad_words: Items[str] | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    max_draft_tokens: int | None = None
    # Accepted with any value, since they cannot change the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    request_id: Any = None


class ConversationBody(SamplingBody):
    """The fields that the three APIs for conversations share."""

    chat_template_kwargs: JsonObject | None = None
    thinking_token_budget: int | None = None


class GenerationBody(SamplingBody):
    """The fields that chat completions and text completions share."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: str | Items[str] = []
    max_tokens: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    # Extensions, under vLLM's names.
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    return_token_ids: bool = False
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    # vLLM's switches, accepted only with the value that changes nothing.
    best_of: int | None = None
    spaces_between_special_tokens: Literal[True] = True
    return_tokens_as_token_ids: Literal[False] = False
    use_beam_search: Literal[False] = False
    # Accepted with any value, since they cannot change the output.
    guided_decoding_backend: Any = None
    # It applies only to beam search.
    length_penalty: Any = None


class ToolName(LenientModel):
    name: str


class NamedTool(StrictModel):
    type: Literal["function"] = "function"
    function: ToolName


class ChatBody(GenerationBody, ConversationBody):
    """The body of `/v1/chat/completions`."""

    messages: Items[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: Items[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: Items[JsonObject] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    # Accepted only with the value that changes nothing.
    modalities: Items[Literal["text"]] = []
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

    @property
    def echoes_logprobs(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def only_echoes(self) -> bool:
        """Whether the reply is the prompt alone, which is how some harnesses score a text."""
        return self.echo and self.max_tokens == 0
