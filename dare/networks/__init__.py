"""Networks in matrix form: the passes, activations, losses, initialisation and the fused kernel."""

from dare.networks.activations import RELU, Activation
from dare.networks.passes import (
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
