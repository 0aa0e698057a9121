"""`Vocabulary`, on each kind of tokenizer."""

import gc
import weakref

import pytest
from models import SMOLLM2, require_model

import gpusample as gs

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

from tiny_tokenizers import PIECES, byte_fallback, byte_level  # noqa: E402

TEXT = "a rich tapestry:\n\tÉtude 🦜 日本語"


def gguf_vocabulary(folder, write):
    gguf, llama_cpp = pytest.importorskip("gguf"), pytest.importorskip("llama_cpp")
    writer = gguf.GGUFWriter(path := folder / "vocabulary.gguf", "llama")
    write(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return llama_cpp.Llama(str(path), vocab_only=True, verbose=False)


def write_sentencepiece(writer):
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(PIECES)  # unknown, control, byte and normal
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES])
    writer.add_token_types(kinds)
    writer.add_token_scores([-1.0] * len(kinds))


def smollm2():
    return transformers.AutoTokenizer.from_pretrained(require_model(SMOLLM2))


def smollm2_gguf(folder):
    pytest.importorskip("gguf")
    from integrations.smollm2_gguf import write_vocabulary

    return gguf_vocabulary(folder, lambda writer: write_vocabulary(writer, smollm2()))


KINDS = {
    "byte-level": lambda _: byte_level(),
    "byte-fallback": lambda _: byte_fallback(),
    "wrapped": lambda _: transformers.PreTrainedTokenizerFast(tokenizer_object=byte_fallback()),
    "in-python": lambda _: transformers.ByT5Tokenizer(),
    "gguf-sentencepiece": lambda folder: gguf_vocabulary(folder, write_sentencepiece),
    "smollm2": lambda _: smollm2(),
    "smollm2-gguf": smollm2_gguf,
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(kind, marks=[pytest.mark.model] * ("smol" in kind)) for kind in KINDS],
)
def vocabulary(request, tmp_path_factory):
    return gs.Vocabulary.from_tokenizer(KINDS[request.param](tmp_path_factory.mktemp("vocabulary")))


def spelled(vocabulary, ids):
    return b"".join(map(vocabulary.token_bytes, ids))


def test_the_tokens_of_a_text_spell_it_also_where_they_split_a_character(vocabulary):
    ids = vocabulary.encode(TEXT)
    assert spelled(vocabulary, ids).removeprefix(b" ") == TEXT.encode()
    assert any(vocabulary.token_bytes(each)[0] & 0xC0 == 0x80 for each in ids)


def test_a_special_tokens_text_gives_its_id(vocabulary):
    special = [each for each in range(3) if not vocabulary.token_bytes(each, special=False)]
    assert vocabulary.encode(vocabulary.token_bytes(special[-1]).decode()) == (special[-1],)


@pytest.mark.parametrize("word", ["tapestry", " tapestry", "🦜", "the end"])
def test_a_bad_word_is_banned_bare_and_after_a_space(vocabulary, word):
    bare = word.strip().encode()
    assert [spelled(vocabulary, ids) for ids in vocabulary.bad_words([word])] == [bare, b" " + bare]


@pytest.mark.parametrize("breaker", ["\n", ":", "The Narrator:", "🦜é", "ee"])
def test_breakers_follow_their_definition(vocabulary, breaker):
    text, pieces = breaker.encode(), list(map(vocabulary.token_bytes, range(len(vocabulary))))
    params = gs.SamplingParams(**vocabulary.dry_breakers([breaker]))
    assert list(params.dry_breaker_ids) == [token for token, piece in enumerate(pieces) if text in piece]
    expected = {
        (token, text[length:])
        for length in range(1, len(text))
        for token, piece in enumerate(pieces)
        if piece.endswith(text[:length]) and text not in piece
    }
    assert {(ids[0], spelled(vocabulary, ids[1:])) for ids in params.dry_breaker_sequences} == expected
    assert params.dry_breaker_ids or expected


def test_a_breakers_tail_is_cut_at_twenty_tokens():
    sequences = gs.Vocabulary.from_tokenizer(byte_level()).dry_breakers(["#" * 50])["dry_breaker_sequences"]
    assert list(map(len, sequences)) == [21]


@pytest.mark.model
def test_llama_cpp_and_transformers_agree_on_every_token(tmp_path):
    ours, theirs = map(gs.Vocabulary.from_tokenizer, (smollm2(), smollm2_gguf(tmp_path)))
    assert len(ours) == len(theirs) == 49152
    for special in (True, False):
        assert all(
            ours.token_bytes(each, special=special) == theirs.token_bytes(each, special=special)
            for each in range(len(ours))
        )


@pytest.mark.model
def test_sentencepiece_without_bytes():
    tokenizer = transformers.AutoTokenizer.from_pretrained(require_model("google-t5/t5-small"))
    vocabulary = gs.Vocabulary.from_tokenizer(tokenizer)
    assert spelled(vocabulary, vocabulary.encode("Die Straße ist schön")).decode() == " Die Straße ist schön"
    words = vocabulary.bad_words(["house", "\n"])  # it has no token for a newline
    assert [tokenizer.convert_ids_to_tokens(ids) for ids in words] == [["house"], ["▁house"]]


def test_a_tokenizers_padding_and_truncation_do_not_count():
    tokenizer = byte_level()
    expected = tuple(tokenizer.encode(TEXT).ids)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=9)
    assert gs.Vocabulary.from_tokenizer(tokenizer).encode(TEXT) == expected


@pytest.mark.parametrize("kind", ["byte-level", "wrapped", "gguf-sentencepiece"])
def test_a_tokenizer_is_read_once_and_not_kept_alive(kind, tmp_path):
    tokenizer = KINDS[kind](tmp_path)
    pieces = weakref.ref(gs.Vocabulary.from_tokenizer(tokenizer)._pieces)
    assert gs.Vocabulary.from_tokenizer(tokenizer)._pieces is pieces()
    del tokenizer
    gc.collect()
    assert pieces() is None


@pytest.mark.parametrize("kind", ["byte-level", "wrapped", "in-python"])
def test_tokens_that_are_added_later_are_seen(kind):
    tokenizer = KINDS[kind](None)
    before = len(gs.Vocabulary.from_tokenizer(tokenizer))
    tokenizer.add_tokens(["<é>"])
    vocabulary = gs.Vocabulary.from_tokenizer(tokenizer)
    assert (vocabulary.encode("<é>"), vocabulary.token_bytes(before)) == ((before,), "<é>".encode())


def test_a_closed_llama_is_refused(tmp_path):
    llama = gguf_vocabulary(tmp_path, write_sentencepiece)
    vocabulary = gs.Vocabulary.from_tokenizer(llama)
    llama.close()
    with pytest.raises(gs.ParameterError, match="closed"):
        vocabulary.encode("the")


def test_refusals():
    vocabulary = gs.Vocabulary.from_tokenizer(byte_level())
    for name, call in [
        ("tokenizer", lambda: gs.Vocabulary.from_tokenizer("gpt2")),
        ("token", lambda: vocabulary.token_bytes(-1)),
        ("token", lambda: vocabulary.token_bytes(len(vocabulary))),
        ("text", lambda: vocabulary.encode("\ud800")),
        ("bad_words", lambda: vocabulary.bad_words("word")),
        ("bad_words", lambda: vocabulary.bad_words([""])),
        ("bad_words", lambda: vocabulary.bad_words(["a"] * 20_000)),
        ("dry_sequence_breakers", lambda: vocabulary.dry_breakers([3])),
        ("dry_sequence_breakers", lambda: vocabulary.dry_breakers(["a" * 257])),
    ]:
        with pytest.raises(gs.ParameterError) as caught:
            call()
        assert caught.value.name == name
