"""From text to token ids: what each token spells, and the settings that people give as words."""

from .vocabulary import Vocabulary

__all__ = ["Vocabulary"]
