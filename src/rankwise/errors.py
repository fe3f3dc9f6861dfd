"""The errors that rankwise raises on purpose. The backend's own subclass torch's, in `backend.errors`."""


class RankwiseError(Exception):
    """A fault whose message says all that a user needs. Commands print it without a traceback and exit 1."""


class InputError(RankwiseError, ValueError):
    """Bad input: the message gives the values, the rule and the remedy. Commands exit 2."""


class UnsupportedError(InputError):
    """A model, optimizer or layout that cannot be run rightly, refused before work starts."""


class CheckpointError(RankwiseError):
    """A checkpoint that is damaged, does not fit the model, or could not be written."""


class TrainingError(RankwiseError, RuntimeError):
    """A run that cannot go on rightly, such as replicas that differ or gradients that stay non-finite."""
