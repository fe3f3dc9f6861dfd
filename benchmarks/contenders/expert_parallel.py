"""transformers' own expert parallel, over its FSDP2 ranks or its tensor-parallel ones, and ours."""

from functools import partial

from benchmarks.contenders import Contender, parallelized
from benchmarks.contenders.tensor_parallel import transformers_training

CONTENDERS = {
    "transformers-ep": Contender(partial(transformers_training, axes=("ep_size", "fsdp_size"))),
    "transformers-ep-tp": Contender(partial(transformers_training, axes=("ep_size", "tp_size"))),
    "ep": parallelized({"ep": -1}, zero=1),
}
