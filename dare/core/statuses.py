"""What the column `status` can say besides `ok`.

A *failed* fit (`error`, `diverged`, `collapsed`) has no risk to speak of. A *flawed* one has, and
it stays in the curve, because leaving out the poor fits would flatter the estimator. Either kind
withholds the verdict.
"""

FLAWED = "unconverged", "dead", "clipped", "rounded"
MEASURED = "ok", *FLAWED
