"""The bf16 sweep forgives a router's near-ties, and nothing else."""

import torch

from benchmarks import architectures, near_ties, tiny_configs


def test_only_near_ties_are_followed():
    scores = torch.tensor([[1.0, 0.501, 0.5, 0.0], [0.0, 0.2, 0.6, 0.9]])
    with near_ties.recording(choices := []):
        torch.tensor([[1.0, 0.5, 0.501, 0.0], [0.0, 0.6, 0.2, 0.9]]).topk(2)
    with near_ties.following(choices):
        values, indices = torch.topk(scores, k=2, dim=-1)
    assert indices.tolist() == [[0, 2], [3, 2]]
    assert values.equal(scores.gather(1, indices))


def test_a_wrong_router_is_still_seen(tmp_path):
    model = tiny_configs.tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    reference = architectures.TrainingInBf16(model, tmp_path)
    assert reference.fault(reference.rounded_loss, reference.rounded) is None
    model.model.layers[1].mlp.gate.weight.data.neg_()
    with near_ties.recording(reference.choices):
        wrong = architectures.Training(model, tmp_path)
    assert reference.choices
    assert reference.fault(reference.loss, wrong.gradients)
