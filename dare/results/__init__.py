"""`sweep` and its `Result`, with all that acts on a result: reports, replay and diagnosis."""
