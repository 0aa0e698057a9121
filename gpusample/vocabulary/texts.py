"""The checks of words and strings that users give, and their limits."""

from ..errors import ParameterError
from ..inputs import values

MAX_WORDS = 1 << 14  # bad words, or banned strings
MAX_BREAKERS = 256
MAX_CHARACTERS = 256  # in each


def checked_text(name: str, text: object) -> str:
    # JSON can spell half of a surrogate pair, on which tokenizers raise.
    if not isinstance(text, str) or text.encode(errors="ignore").decode() != text:
        raise ParameterError(name, f"{name} takes Unicode text, not {values.brief(text)}")
    return text


def checked_texts(name: str, given: object, most: int) -> tuple[str, ...]:
    texts = tuple(checked_text(name, text) for text in values.items(name, given, "strings", most))
    for text in texts:
        if not 0 < len(text) <= MAX_CHARACTERS:
            message = f"{name} takes strings of 1 to {MAX_CHARACTERS} characters, not {values.brief(text)}"
            raise ParameterError(name, message)
    return tuple(dict.fromkeys(texts))
