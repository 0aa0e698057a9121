"""What each library's tokenizer says about its tokens. None of the libraries is imported for this."""

import copy
import ctypes
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from ..errors import ParameterError
from ..inputs import values

# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(Protocol):
    def count(self) -> int: ...

    def encode(self, text: str) -> Sequence[int]: ...

    def pieces(self) -> tuple[list[bytes], Collection[int]]:
        """Each token's bytes in the middle of a text, and the ids of the special tokens."""


def _speller(decode: Callable[[list[str]], str]) -> Callable[[str], bytes]:
    """From a token's name to its bytes. A decoder gives only whole characters, so ask it how it writes é."""
    if decode(["\xc3", "\xa9"]) == "\xe9":
        return lambda name: name.translate(_TO_LATIN_1).encode("latin-1", "ignore")
    has_fallback = decode(["<0xC3>", "<0xA9>"]) == "\xe9"
    # Between two others, a token keeps the spaces that a decoder strips from the ends of a text.
    before = len(decode(["a"]))
    after = len(decode(["a", "a"])) - before

    def spell(name: str) -> bytes:
        if has_fallback and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return decode(["a", name, "a"])[before:-after].encode()

    return spell


def _pieces(ids: Mapping[str, int], added: Mapping[int, Any], decode: Any) -> tuple[list[bytes], set[int]]:
    pieces, spell = [b""] * (max([*ids.values(), *added], default=-1) + 1), _speller(decode)
    for name, token in ids.items():
        if token not in added:
            pieces[token] = spell(name)
    for token, each in added.items():
        pieces[token] = each.content.encode()
    return pieces, {token for token, each in added.items() if each.special}


class _Tokenizers:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def count(self) -> int:
        return int(self._tokenizer.get_vocab_size(False)) + len(self._tokenizer.get_added_tokens_decoder())

    def encode(self, text: str) -> Sequence[int]:
        tokenizer = self._tokenizer
        if tokenizer.truncation or tokenizer.padding:
            tokenizer = self._tokenizer = copy.deepcopy(tokenizer)
            tokenizer.no_truncation()
            tokenizer.no_padding()
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def pieces(self) -> tuple[list[bytes], Collection[int]]:
        tokenizer = self._tokenizer
        decode = " ".join if tokenizer.decoder is None else tokenizer.decoder.decode
        return _pieces(tokenizer.get_vocab(), tokenizer.get_added_tokens_decoder(), decode)


class _Transformers:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def count(self) -> int:
        return int(self._tokenizer.vocab_size) + len(self._tokenizer.added_tokens_decoder)

    def encode(self, text: str) -> Sequence[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def pieces(self) -> tuple[list[bytes], Collection[int]]:
        tokenizer = self._tokenizer
        if hasattr(tokenizer, "backend_tokenizer"):
            pieces, special = _Tokenizers(tokenizer.backend_tokenizer).pieces()
        else:
            added, decode = tokenizer.added_tokens_decoder, tokenizer.convert_tokens_to_string
            pieces, special = _pieces(tokenizer.get_vocab(), added, decode)
        return pieces, {*special, *tokenizer.all_special_ids}


class _Llama:
    def __init__(self, llama: Any) -> None:
        self._llama = llama

    def _open(self) -> Any:
        if self._llama.model is None:  # llama.cpp would read freed memory
            raise ParameterError("tokenizer", "this vocabulary's Llama has been closed")
        return self._llama

    def count(self) -> int:
        return int(self._open().n_vocab())

    def encode(self, text: str) -> Sequence[int]:
        return list(self._open().tokenize(text.encode(), add_bos=False, special=True))

    def pieces(self) -> tuple[list[bytes], Collection[int]]:
        library = sys.modules["llama_cpp"]
        handle, buffer = library.llama_model_get_vocab(self._open().model), ctypes.create_string_buffer(1)
        hidden = library.LLAMA_TOKEN_ATTR_CONTROL | library.LLAMA_TOKEN_ATTR_UNKNOWN
        pieces, tokens = [], range(self.count())
        for token in tokens:
            while (size := library.llama_token_to_piece(handle, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(buffer.raw[:size])
        return pieces, {token for token in tokens if library.llama_vocab_get_attr(handle, token) & hidden}


_KINDS: dict[tuple[str, str], Callable[[Any], Tokenizer]] = {
    ("llama_cpp", "Llama"): _Llama,
    ("tokenizers", "Tokenizer"): _Tokenizers,
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"): _Transformers,
}


def adapt(tokenizer: object) -> Tokenizer:
    for (module, name), kind in _KINDS.items():
        if isinstance(tokenizer, getattr(sys.modules.get(module), name, ())):
            return kind(tokenizer)
    raise values.refusal("tokenizer", "a tokenizer of transformers or tokenizers, or a Llama", tokenizer)
