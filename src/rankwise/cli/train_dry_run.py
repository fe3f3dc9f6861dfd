"""`rankwise train --dry-run`: the layout, and each rank's layers and memory, from the model's config alone."""

from rich import box
from rich.filesize import decimal
from rich.table import Table

from rankwise.cli.train_display import counted, layers_text, plain_console
from rankwise.distributed.launch import Job, choose_device
from rankwise.hf.loading import build_model
from rankwise.layout.text import ranks_text
from rankwise.train.memory import estimate
from rankwise.train.run.optimizer import STATES_A_PARAMETER
from rankwise.train.run.options import Options
from rankwise.train.run.setup import read_schedule, sequence_length, settings_of
from rankwise.train.run.sizes import Sizes

_PARTS = ("weights", "gradients", "optimizer", "activations", "overhead", "total")
_WIDEST_TABLE = 200


def show_dry_run(options: Options, job: Job | None) -> None:
    sizes = Sizes.of(options, job, options.device or choose_device())  # GPUs may be planned for where there are none.
    model = build_model(options.model)
    parameters, seq = sum(weight.numel() for weight in model.parameters()), sequence_length(options, model)
    memories = estimate(
        model,
        sizes.layout,
        settings_of(options, sizes),
        sequences=sizes.batch,
        length=seq,
        schedule=read_schedule(options),
        optimizer_states=STATES_A_PARAMETER[options.optimizer],
        shares_host=sizes.shares_host,
    )
    table = Table("ranks", "layers", box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False)
    for part in _PARTS:
        table.add_column(part, justify="right")
    width = options.tp * sizes.dp
    for position, memory in enumerate(memories):
        ranks = ranks_text(range(position * width, (position + 1) * width))
        table.add_row(ranks, layers_text(memory.blocks), *(decimal(getattr(memory, part)) for part in _PARTS))
    console = plain_console(shown=job is None or job.rank == 0)
    console.print(f"{sizes.layout}\n")
    console.print(f"{options.model}: {parameters:,} parameters, {options.precision}, zero {sizes.zero}")
    microbatches = counted(sizes.microbatches, "microbatch", "es")
    console.print(f"{counted(sizes.batch, 'sequence')} of {seq} tokens a step, in {microbatches}\n")
    shared = ", which share one copy of the weights" if sizes.shares_host and sizes.zero == 3 else ""
    console.print(f"Memory of each of the ranks{shared}, beside what Python and torch take:")
    console.width = _WIDEST_TABLE  # A narrow terminal wraps lines, which is better than figures cut short.
    console.print(table)
