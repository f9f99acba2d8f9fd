"""Fine-tunes language models, by running the `flashover` command that is installed with this package."""

from ._api import TrainResult, evaluate, generate, train
from ._process import FlashoverError

__all__ = ["FlashoverError", "TrainResult", "evaluate", "generate", "train"]
