"""Write the key lines of note 15's kernels. kernel_exercise.md has the task and hints."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from convolution import NOTE

GAPS = [
    "fill the patch, sX, with this vector of channels",
    "give the lower and the upper corner of the base pixel's walk",
]

if __name__ == "__main__":
    lab.kernel_exercise(__file__, NOTE, GAPS, cases=[2, 6])
