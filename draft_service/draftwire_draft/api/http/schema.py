"""The request bodies. A field that is not declared here is refused by name, unless it is null."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

MAX_CHOICES = 128

JsonObject = dict[str, Any]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


class Echoed(Fields):
    """Applications send replies back as they got them, with whatever their client added."""

    model_config = ConfigDict(extra="ignore")


class Part(Echoed):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[list[Part], BeforeValidator(_as_parts)]


def text_of(content: list[Part]) -> str:
    return "\n".join(part.text for part in content)


class Function(Echoed):
    name: str
    arguments: str | JsonObject = ""


class Call(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Echoed):
    role: str
    content: Content = []
    name: str = ""
    tool_calls: list[Call] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    audio: None = None
    function_call: None = None


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: JsonObject = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    """vLLM's extension."""

    schema_: str | JsonObject | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: Content


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Shared(Fields):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: str | list[str] = []
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    # Extensions, under vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    cache_salt: str | None = None
    max_draft_tokens: int | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: str | JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    # Taken only with the value that changes nothing.
    best_of: int | None = None
    priority: Literal[0] = 0
    bad_words: list[str] = Field([], max_length=0)
    spaces_between_special_tokens: Literal[True] = True
    return_token_ids: Literal[False] = False
    return_tokens_as_token_ids: Literal[False] = False
    use_beam_search: Literal[False] = False
    include_stop_str_in_output: Literal[False] = False
    skip_special_tokens: Literal[True] = True
    # These cannot change the output.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    request_id: Any = None
    guided_decoding_backend: Any = None
    length_penalty: Any = None  # it is for beam search


class ToolName(Echoed):
    name: str


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: ToolName


class ChatBody(Shared):
    messages: list[Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[JsonObject] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    modalities: list[Literal["text"]] = []
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False
    add_special_tokens: Literal[False] = False
    include_reasoning: Literal[True] = True
    echo: Literal[False] = False


class CompletionBody(Shared):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    suffix: Literal[""] = ""
    add_special_tokens: Literal[True] = True
