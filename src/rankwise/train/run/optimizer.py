"""The optimizer of `rankwise train`: its parameter groups, and their settings at each step."""

from torch import nn, optim

from rankwise.train.run.options import Options

_KINDS = {"adamw": optim.AdamW, "sgd": optim.SGD}
STATES_A_PARAMETER = {"adamw": 2, "sgd": 0}


def build_optimizer(options: Options, model: nn.Module, parameters: list[nn.Parameter]) -> optim.Optimizer:
    """Weight decay applies to the first group."""
    if options.decay_all:
        return _KINDS[options.optimizer](parameters, fused=True)
    exempt = _norms_and_biases(model)
    decayed, others = ([each for each in parameters if (each in exempt) == side] for side in (False, True))
    return _KINDS[options.optimizer]([{"params": decayed}, {"params": others}], fused=True)


def set_rates(optimizer: optim.Optimizer, lr: float, weight_decay: float) -> None:
    for number, group in enumerate(optimizer.param_groups):
        group.update(lr=lr, weight_decay=weight_decay if number == 0 else 0.0)


def _norms_and_biases(model: nn.Module) -> set[nn.Parameter]:
    """Most are vectors, but a norm for each head or a bias for each expert is a matrix."""
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim < 2 or "bias" in name.split("_") or type(module).__name__.endswith("Norm")
    }
