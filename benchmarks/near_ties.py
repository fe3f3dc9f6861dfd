"""Has a reference run break near-ties in top-k as another run did.

Rounding can send a token to another expert where two router scores nearly tie. Either choice is right, but the results
then differ by far more than rounding does.
"""

from contextlib import contextmanager
from unittest import mock

import torch

NEAR = 0.05
"""The widest gap that counts as a tie, in standard deviations of the scores."""
_MASKED = -1e30


@contextmanager
def _after_topk(handle):
    """Patches the functions, since a TorchFunctionMode would change which kernels run."""
    stock = torch.topk

    def topk(scores, k, dim=-1, largest=True, sorted=True):
        result = stock(scores, k, dim, largest, sorted)
        is_choice = largest and dim in (-1, scores.dim() - 1) and scores.is_floating_point() and not scores.is_meta
        if not (is_choice and result.indices.numel()):
            return result
        rows = scores.detach().float().reshape(-1, scores.shape[-1])
        indices = handle(rows, result.indices.reshape(-1, k)).view_as(result.indices)
        return result if indices.equal(result.indices) else type(result)((scores.gather(-1, indices), indices))

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield


def recording(choices):
    """Append each row's scores and top-k indices to `choices`, as lists: a pipeline refuses a kept tensor."""

    def record(scores, indices):
        choices.extend(zip(scores.tolist(), indices.tolist(), strict=True))
        return indices

    return _after_topk(record)


def following(choices):
    """Each row takes the choice recorded for the most similar scores, if by its own scores that is a near-tie."""

    def follow(scores, indices):
        alike = [(s, i) for s, i in choices if len(s) == scores.shape[1] and len(i) == indices.shape[1]]
        if not alike:
            return indices
        their_scores, theirs = map(torch.tensor, zip(*alike, strict=True))
        distances = torch.cdist(*(each.where(each > _MASKED, 0) for each in (scores, their_scores)))
        theirs = theirs[distances.argmin(1)]
        gap = scores.gather(1, indices).amin(1) - scores.gather(1, theirs).amin(1)
        differs = (theirs.sort().values != indices.sort().values).any(1)
        return torch.where((differs & (gap <= NEAR * scores[scores > _MASKED].std()))[:, None], theirs, indices)

    return _after_topk(follow)
