"""ReLU networks in matrix form: passes, initialisation, training and the fused kernel."""

from dare.networks.passes import (
    RELU,
    Activation,
    Layer,
    Network,
    backward,
    cross_entropy,
    descend,
    forward,
    gradients,
    output,
    squared_loss,
)

__all__ = [
    "RELU",
    "Activation",
    "Layer",
    "Network",
    "backward",
    "cross_entropy",
    "descend",
    "forward",
    "gradients",
    "output",
    "squared_loss",
]
