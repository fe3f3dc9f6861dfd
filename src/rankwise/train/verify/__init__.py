"""`Trainer.verify`: one step's gradients against those of the plain model on the whole batch, in one process."""
