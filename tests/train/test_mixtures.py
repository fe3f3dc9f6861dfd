"""`rankwise train` on a mixture of experts: --ep, the balancing loss's weight, and the busiest expert's load."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from rankwise import Layout
from rankwise.distributed.group import Group
from rankwise.hf.expert_load import ExpertLoad
from rankwise.train.memory import estimate
from rankwise.train.settings import Settings
from tests.experts.mixtures import mixture
from tests.train.command import SGD, logged, sequences, train
from tests.train.texts import small_tokenizer


@pytest.fixture
def folder(folder):
    mixture("mixtral", vocab_size=300, router_aux_loss_coef=0.02).save_pretrained("model")
    small_tokenizer().save_pretrained("model")
    return folder


def test_weighted_balancing_loss_and_load_match_one_process(folder):
    flags = "--ep 2 --microbatches 2 --recompute --router-aux-loss-coef 0.5 --verify --steps 1 --log log --out out"
    assert train(f"{SGD} {flags}") == 0
    model = AutoModelForCausalLM.from_pretrained("model", output_router_logits=True, router_aux_loss_coef=0.5)
    output = model(**sequences(folder / "data.txt").shuffled(0, 12, seed=0))
    counts = torch.stack([logits.topk(2).indices.flatten().bincount(minlength=5) for logits in output.router_logits])
    (line,) = logged(folder / "log")
    assert line["loss"] == pytest.approx(output.loss.item(), 1e-5)
    assert line["expert_load"] == pytest.approx(counts.max().item() / counts.double().mean().item())
    config = json.loads((folder / "out/config.json").read_text())
    assert (config["output_router_logits"], config["router_aux_loss_coef"]) == (False, 0.02)


def test_load_leaves_out_evaluation_passes():
    model, ids = mixture("mixtral", layers=1), torch.arange(16)[None]
    load = ExpertLoad(model, torch.device("cpu"))
    with load.counting():
        model.eval()(torch.ones_like(ids))  # as the first step's proof that packed documents stay apart
        (logits,) = model.train()(ids, output_router_logits=True).router_logits
    assert load.busiest(Group()) == pytest.approx(logits.topk(2).indices.flatten().bincount().max() / (2 * 16 / 5))


def test_random_weights_turn_the_loss_on_but_not_for_held_out_data(folder):
    def first_line(flags):
        recipe = "--lr 0 --seq 16 --random-weights --steps 1 --precision fp32"
        assert train(f"{recipe} --eval-data held.txt --log log --overwrite {flags}") == 0
        return logged(folder / "log")[0]

    on, off = first_line(""), first_line("--router-aux-loss-coef 0")
    assert 0.02 * 2 <= on["loss"] - off["loss"] <= 0.02 * 5  # the loss is 2 when routing is even, and at most 5
    assert on["eval_loss"] == pytest.approx(off["eval_loss"], 1e-6)


def test_dry_run_divides_the_experts(folder):
    def optimizer_bytes(ep):
        with torch.device("meta"):
            model = mixture("mixtral", experts=4)
        return estimate(model, Layout(ep=ep), Settings(), sequences=4, length=8)[0].optimizer

    assert optimizer_bytes(1) - optimizer_bytes(2) == 8 * 2 * (2 * 3 * 16 * 32)  # two experts of each of two layers
    assert train("--ep 2 --dp 2 --dry-run") == 0


def test_padding_stays_out_of_the_balancing_loss(folder):
    examples = [list(range(3, 15)), [7, 8, 9], [20, 21]]  # one of the four microbatches is all padding
    (folder / "ids.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in examples))
    flags = "--data ids.jsonl --seq 16 --batch 4 --dp 2 --microbatches 2 --router-aux-loss-coef 0.5 --precision fp32"
    assert train(f"{flags} --steps 1 --log log") == 0
    model = AutoModelForCausalLM.from_pretrained("model", output_router_logits=True, router_aux_loss_coef=0.5)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, examples)), batch_first=True)
    loss = model(ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100)).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    (line,) = logged(folder / "log")
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-4)
