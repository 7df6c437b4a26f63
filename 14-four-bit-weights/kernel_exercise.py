"""Write the key lines of note 14's kernel. kernel_exercise.md has the task and hints."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from four_bit_weights import NOTE

GAPS = [
    "turn the low nibble of each half into a weight, with no conversion instruction",
    "read this thread's eight words of codes, and its word of scales",
]

if __name__ == "__main__":
    lab.kernel_exercise(__file__, NOTE, GAPS, cases=[4])
