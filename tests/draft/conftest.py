import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from draftwire_cli.flags import DEFAULT_DRAFT
from draftwire_engine.loading.checkpoint import Checkpoint


@pytest.fixture(scope="package")
def byte_level():
    return Checkpoint.find(DEFAULT_DRAFT).tokenizer()


@pytest.fixture(scope="package")
def sentencepiece():
    """Llama's kind of pipeline over a Unigram model, with a turn marker that is not flagged special."""
    words = [
        "<unk>",
        "<s>",
        "</s>",
        "▁",
        "▁hello",
        "▁world",
        "▁a",
        *"abcdefghijklmnopqrstuvwxyz<>/[]",
    ]
    pieces = [(word, -1.0) for word in words] + [(f"<0x{byte:02X}>", -9.0) for byte in range(256)]
    backend = Tokenizer(models.Unigram(pieces, 0, True))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(words[:3])
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in ("[turn]", "[think]")])
    template = (
        "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
        "{% endif %}[turn]{{ m.content }}</s>{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
