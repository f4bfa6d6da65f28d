"""The rate that theory predicts."""


def minimax_exponent(beta: float, dim: float) -> float:
    """Stone's exponent −2β/(2β+d).

    >>> minimax_exponent(beta=1, dim=2)
    -0.5
    """
    return float(-2 * beta / (2 * beta + dim))
