"""What grammars and requests need to know about a model's tokens. Each table is made at its first use."""

import weakref
from functools import cached_property
from typing import Any

import llama_cpp
import numpy as np

from ...params import SamplingParams
from ...vocabulary import Vocabulary

__all__ = ["Tokens"]


class Tokens:
    def __init__(self, llama: llama_cpp.Llama) -> None:
        self.handle: Any = llama_cpp.llama_model_get_vocab(llama.model)
        self.count = llama.n_vocab()
        self._llama = weakref.ref(llama)  # a circle would keep a dropped model in memory

    def mask_for_min_tokens(self, mask: Any, params: SamplingParams, position: int) -> Any:
        """A mask rather than stop tokens, because `generate` may go on past the end of a text."""
        if position >= params.min_tokens:
            return mask
        unended = np.ones(self.count, bool) if mask is None else mask.copy()
        unended[self.ends[self.ends != (params.forced_ids or {}).get(position, -1)]] = False
        return unended if unended.any() else mask  # a grammar may allow nothing but the end

    @cached_property
    def ends(self) -> Any:
        """The ids of the tokens that end a text."""
        return np.flatnonzero([llama_cpp.llama_vocab_is_eog(self.handle, each) for each in range(self.count)])

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes, as a grammar sees them."""
        return list(map(Vocabulary.from_tokenizer(self._llama()).token_bytes, range(self.count)))

    @cached_property
    def prefix_tree(self) -> list[tuple[Any, Any]]:
        """Level by level, some tokens and their parents. The first level's parent is -1.

        A parent is the longest other token that begins a token's text, so a grammar that refuses it refuses
        the child too. That does not hold for an end token, or for a part of a character.
        """
        parents, depths = [-1] * self.count, [0] * self.count
        stems: dict[bytes, int] = {}
        for token in sorted(set(range(self.count)) - set(self.ends.tolist()), key=self.pieces.__getitem__):
            piece = self.pieces[token]
            for length in range(len(piece) - 1, 0, -1):
                if (parent := stems.get(piece[:length])) is not None:
                    parents[token], depths[token] = parent, depths[parent] + 1
                    break
            if piece.decode(errors="ignore").encode() == piece:
                stems[piece] = token
        parent_of, depth_of = np.array(parents), np.array(depths)
        levels = (np.flatnonzero(depth_of == depth) for depth in range(max(depths) + 1))
        return [(level, parent_of[level]) for level in levels]
