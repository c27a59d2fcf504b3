"""A request processor over a tokenizer of single bytes, which is quick to build for any template."""

import functools
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftwire import FINISH_REASON_STOP, Reply, build_request
from draftwire.v1.verifier_pb2 import GetModelInfoResponse
from draftwire_draft.text.chat.template import ChatSettings
from draftwire_draft.text.processor import RequestProcessor
from draftwire_draft.text.records import Commit
from draftwire_verifier.loading import tokenizer_files
from tests.support.transcripts import respond

CHAT = [{"role": "user", "content": "a"}]
EOS = 0
CONTROLS = ("<|im_end|>", "<|im_start|>", "<|python_tag|>")
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


@functools.cache
def smollm3_template():
    return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text(
        "utf-8"
    )


class SmallTarget:
    """`markers` are added tokens, and `special` are special ones, which have no text in a reply."""

    def __init__(self, template, markers, special, context_length, sentencepiece):
        words = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        if sentencepiece:
            backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
        backend.add_special_tokens([*CONTROLS, *special])
        backend.add_tokens(list(markers))
        self.tokenizer = backend
        info = GetModelInfoResponse(
            vocabulary_size=backend.get_vocab_size(),
            context_length=context_length,
            cache_tokens=context_length,
            eos_token_ids=[EOS],
        )
        wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
        self.processor = RequestProcessor.build(
            info, tokenizer_files(wrapped), None, ChatSettings()
        )

    def prepare(self, prompt=CHAT, **options):
        return self.processor.prepare(build_request(prompt, **{"seed": 1, **options}))

    def ids(self, text):
        return self.tokenizer.encode(text).ids

    def prompt(self, prompt=CHAT, **options):
        ids = list(self.prepare(prompt, **options).start.prompt_token_ids)
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def grammar(self, prompt=CHAT, **options):
        return self.processor.grammars.compiler.compile(
            self.prepare(prompt, **options).start.grammar
        )

    def allows(self, said, prompt=CHAT, **options):
        """Whether the masks let the model say this, and then end its turn."""
        grammar = self.grammar(prompt, **options)
        for token_id in [*self.ids(said), EOS]:
            if not grammar.mask()[token_id // 8] >> token_id % 8 & 1:
                return False
            grammar.advance([token_id])
        return True

    def read_windows(self, windows, prompt=CHAT, reason=FINISH_REASON_STOP, **options):
        """The reply that a client gets if the target commits these lists of ids."""
        transcript = self.prepare(prompt, **options).transcript
        responses = []
        for index, ids in enumerate(windows, start=1):
            finish_reason = reason if index == len(windows) else None
            commit = Commit(ids, len(ids), finish_reason=finish_reason or 0)
            responses.append(respond(transcript, commit))
            if responses[-1].HasField("finish"):
                break
        return Reply.join(responses)

    def read(self, said, prompt=CHAT, **options):
        return self.read_windows([[*self.ids(said), EOS]], prompt, **options)


@functools.cache
def small_target(template, markers=MARKERS, special=(), context_length=8192, sentencepiece=False):
    if isinstance(template, tuple):
        template = dict(template)
    return SmallTarget(template, markers, special, context_length, sentencepiece)


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
