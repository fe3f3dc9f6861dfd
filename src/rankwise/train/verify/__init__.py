"""`Trainer.verify`: one step's gradients against those of the plain model on the whole batch, in one process."""

from rankwise.train.verify.plain_model import PlainModel
from rankwise.train.verify.verifier import Verifier

__all__ = ["PlainModel", "Verifier"]
