import pytest
import torch
from transformers import AutoModelForCausalLM

from rankwise import Layout
from rankwise.train.memory import estimate
from rankwise.train.run.optimizer import StackedMuon, hidden_matrices
from rankwise.train.settings import Settings
from tests.experts.mixtures import mixture
from tests.models import tiny_model
from tests.train.command import sequences, train, weights


@pytest.mark.parametrize("layout", ["--dp 2 --zero 3", "--tp 2 --pp 2"])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(folder, layout):
    flags = "--optimizer muon --lr 0.01 --eps 1e-3 --weight-decay 0.5 --clip 0 --decay none --warmup 0"
    assert train(f"{flags} --packing stream --precision fp32 --seq 16 --batch 12 --steps 2 {layout} --out out") == 0

    model, data = AutoModelForCausalLM.from_pretrained("model"), sequences(folder / "data.txt")
    named = dict(model.named_parameters())
    hidden, norms = ([each for name, each in named.items() if word in name] for word in ("_proj", "norm"))
    groups = [dict(params=[model.model.embed_tokens.weight], weight_decay=0.5), dict(params=norms, weight_decay=0)]
    muon = torch.optim.Muon(hidden, lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
    optimizers = [muon, torch.optim.AdamW(groups, lr=0.01, eps=1e-3)]
    for step in range(2):
        model(**data.shuffled(12 * step, 12, seed=0)).loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    before, after = weights("model"), weights("out")
    for name, wanted in named.items():  # Muon rounds to bf16
        assert (after[name] - wanted).norm() < 0.03 * (wanted - before[name]).norm(), name


def test_each_stacked_expert_is_orthogonalised_alone():
    model = mixture("gpt_oss", layers=1)
    chosen = {name.partition("mlp.")[2] for name, each in model.named_parameters() if each in hidden_matrices(model)}
    assert chosen == {"", "router.weight", "experts.gate_up_proj", "experts.down_proj"}

    stacked = torch.nn.Parameter(torch.zeros(2, 96, 80))  # large enough for our GEMM
    matrices = [torch.nn.Parameter(torch.zeros(96, 80)) for _ in stacked]
    ours, torchs = StackedMuon([stacked]), torch.optim.Muon(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(2):
        stacked.grad = torch.randn(2, 96, 80) * torch.tensor([1, 1e-3]).view(2, 1, 1)
        for matrix, grad in zip(matrices, stacked.grad, strict=True):
            matrix.grad = grad
        ours.step()
        torchs.step()
    for got, wanted in zip(stacked, matrices, strict=True):
        assert (got - wanted).norm() < 0.05 * wanted.norm()


def test_dry_run_counts_the_owners_copies_of_weights_and_gradients():
    with torch.device("meta"):
        model = tiny_model(layers=8)
    hidden = hidden_matrices(model)
    (memory,) = estimate(model, Layout(dp=2), Settings(zero=3), sequences=2, length=8, muon_weights=hidden)
    assert memory.optimizer >= 3 * sum(each.nbytes for each in hidden) / 2
