"""Rounding of sizes."""


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bitmap_words(vocab_size: int) -> int:
    return round_up(vocab_size, 128) // 32
