"""Bytes to text that is safe to stream."""

import codecs


class TextStream:
    """Holds back half a character, and whatever may yet turn out to be a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, piece: bytes, last: bool) -> str:
        """The text that `piece` releases. It ends before a stop string, which sets `stopped`."""
        text = self._held + self._decoder.decode(piece, last)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        end = 0
        while end < len(text) and (last or not any(stop.startswith(text[end:]) for stop in self._stops)):
            end += 1
        self._held = text[end:]
        return text[:end]
