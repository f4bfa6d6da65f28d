"""Training on Hopper GPUs in one fused kernel. Pallas is imported only when the kernel is used."""

from dare.networks.fused.adam import Adam, Moments
from dare.networks.fused.batching import advance
from dare.networks.fused.layout import Packed, pack, padded_width, unsupported
from dare.networks.fused.probe import recognise
from dare.networks.fused.verdicts import unavailable, unsuitable_device

__all__ = [
    "Adam",
    "Moments",
    "Packed",
    "advance",
    "pack",
    "padded_width",
    "recognise",
    "unavailable",
    "unsuitable_device",
    "unsupported",
]
