"""TRL's fused head gives the same scores and gradients when it skips padding and repeated prefixes."""

from types import SimpleNamespace

import pytest
import torch

import rankwise as rw
from rankwise.hf import prefix_sharing
from rankwise.hf.trl_head import optimize_fused_head
from tests.models import tiny_model

IDS = torch.tensor([[5, 6, 7, 8, 9, 10, 11], [5, 6, 7, 8, 20, 0, 0], [5, 6, 7, 30, 31, 32, 0]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "labels": IDS.masked_fill(IDS < 7, -100)}
LEFT_PADDED = {key: value.roll(2, 1) for key, value in PADDED.items()}
PACKED = {key: PADDED[key][IDS > 0][None] for key in ("input_ids", "labels")}
PACKED["position_ids"] = torch.arange(7).expand_as(IDS)[IDS > 0][None]


def scores(model, add_head, batch, is_bf16):
    add_head(model, outputs=("log_probs", "entropy", "is_top1", "mean_logits"))
    model.gradient_checkpointing_enable()
    with torch.autocast("cpu", enabled=is_bf16):
        output = model.train()(**batch, fused_lm_head=True)
    (output.loss + output.entropy.mean()).backward()
    return dict(output) | {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("batch", "is_bf16", "widths"),
    [(PADDED, False, [8]), (PACKED, False, [8]), (LEFT_PADDED, False, []), (PADDED, True, [8])],
)
def test_the_scores_are_trls_own(monkeypatch, batch, is_bf16, widths):
    utils, function = (
        pytest.importorskip("trl.trainer.utils"),
        pytest.importorskip("trl.kernels").ChunkedLogProbFunction,
    )
    wanted = scores(tiny_model(layers=2), utils.add_fused_lm_head, batch, is_bf16)
    for name in ("apply", "forward", "backward"):  # so that they are restored
        monkeypatch.setattr(function, name, getattr(function, name))
    trees, describing = [], prefix_sharing.describing
    monkeypatch.setattr(prefix_sharing, "describing", lambda rows: trees.append(rows.tree) or describing(rows))
    optimize_fused_head(patched := SimpleNamespace(add_fused_lm_head=utils.add_fused_lm_head))
    found = scores(rw.optimize(tiny_model(layers=2)), patched.add_fused_lm_head, batch, is_bf16)
    torch.testing.assert_close(found, wanted, atol=5e-2 if is_bf16 else 1e-5, rtol=0)
    assert [len(tree.firsts) for tree in trees[2:]] == widths  # the first two are the proof's
