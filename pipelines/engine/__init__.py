"""Runs a language model on token ids: load it, sample from it, capture its activations."""

from .capturing import Captured, capture
from .errors import ModelError, ModelTooLargeError
from .loading import load_model
from .model import Model
from .requests import Finished, Request
from .sampler import Sampler
from .sites import Site
from .steering import Steering

__all__ = [
    "Captured",
    "Finished",
    "Model",
    "ModelError",
    "ModelTooLargeError",
    "Request",
    "Sampler",
    "Site",
    "Steering",
    "capture",
    "load_model",
]
