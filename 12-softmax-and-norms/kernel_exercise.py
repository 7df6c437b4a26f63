"""Write the key lines of note 12's kernels. kernel_exercise.md has the task and hints."""

from cutegemm import lab  # isort: skip (first, because it explains a missing DSL)

from softmax_and_norms import NOTE

GAPS = [
    "merge the summaries of neighbouring lanes, so that each of them has the result",
    "give this block's summary to every block of the cluster, and wait for theirs",
    "add up the squares of this row of the tile, and leave the sum in `squares`",
]

if __name__ == "__main__":
    lab.kernel_exercise(__file__, NOTE, GAPS, cases=[2, 5])
