"""Exercise 14: the bit trick in fp16, with one shift for each word instead of three.

fp16 has a sign bit, 5 bits of exponent with a bias of 15, and 10 bits of fraction. That is room for
two nibbles, so `unpack` below takes two pairs from a word before it shifts. Fill in the two gaps,
then run this file. It needs no GPU.
"""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

import struct


def constants(place: int) -> tuple[int, int, float]:
    """The 16-bit mask and magic, and the bias, for a code in nibble `place` (0 or 1) of a half.

    `(half & mask) | magic`, read as fp16, must be `bias + code - 8`.
    """
    return lab.todo()


def pack(codes: list[int]) -> int:
    """The 32-bit word from which `unpack` gets these eight codes, less 8, in the same order."""
    return lab.todo()


def splice(half: int, place: int) -> float:
    mask, magic, bias = constants(place)
    (number,) = struct.unpack("<e", struct.pack("<H", (half & mask | magic) & 0xFFFF))
    return number - bias


def unpack(word: int) -> list[float]:
    """Four registers' values. A register's first value is its low half."""
    return [
        splice(shifted >> half & 0xFFFF, place)
        for shifted in (word, word >> 8)
        for place in (0, 1)
        for half in (0, 16)
    ]


def check() -> None:
    for place in (0, 1):
        values = [splice(code << 4 * place, place) for code in range(16)]
        lab.expect(
            values == [values[0] + code for code in range(16)],
            f"in nibble {place}, the codes do not come out 1 apart. What is its lowest bit worth?",
        )
        lab.expect(values[8] == 0, f"in nibble {place}, the code 8 gives {values[8]}, and not 0.")
        lab.expect(
            splice(0xFFFF ^ 15 << 4 * place, place) == -8,
            f"the neighbours of nibble {place} get through the mask.",
        )
    for codes in ([11, 3, 14, 8, 0, 15, 6, 9], [1, 2, 4, 5, 7, 10, 12, 13]):
        got = [round(value) + 8 for value in unpack(pack(codes))]
        lab.expect(got == codes, f"{codes} come back as {got}. A pair's codes lie 16 bits apart.")


if __name__ == "__main__":
    lab.exercise(check)
