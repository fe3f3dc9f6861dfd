"""`Trainer.verify`: one step's gradients against those of the plain model on the whole batch, in one process."""

from rankwise.training.verification.plain_model import PlainModel
from rankwise.training.verification.verifier import Verifier

__all__ = ["PlainModel", "Verifier"]
