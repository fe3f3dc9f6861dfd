"""`rankwise train --dry-run`: the layout, and each rank's layers and memory, from the model's config alone."""

from rich import box
from rich.filesize import decimal
from rich.table import Table

from rankwise.cli.train_display import counted, layers_text, plain_console
from rankwise.launch import choose_device, find_job
from rankwise.layout.text import ranks_text
from rankwise.training.hf.loading import build_model
from rankwise.training.memory import estimate
from rankwise.training.run.options import Options
from rankwise.training.run.setup import read_schedule, sequence_length, settings_of
from rankwise.training.run.sizes import Sizes

_PARTS = ("weights", "gradients", "optimizer", "activations", "total")
# A larger run is taken to be planned for a cluster.
_MOST_RANKS_ASSUMED_LOCAL = 16


def show_dry_run(options: Options, sizes: Sizes) -> None:
    model = build_model(options.model)
    parameters, seq = sum(weight.numel() for weight in model.parameters()), sequence_length(options, model)
    job = find_job()
    shares_host = job is None and sizes.layout.world_size <= _MOST_RANKS_ASSUMED_LOCAL and _on_cpu(options)
    memories = estimate(
        model,
        sizes.layout,
        settings_of(options, sizes),
        sequences=sizes.batch,
        length=seq,
        schedule=read_schedule(options),
        optimizer_states=2 if options.optimizer == "adamw" else 0,
        shares_host=shares_host,
    )
    table = Table("ranks", "layers", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for part in _PARTS:
        table.add_column(part, justify="right")
    width = options.tp * sizes.dp
    for position, memory in enumerate(memories):
        ranks = ranks_text(range(position * width, (position + 1) * width))
        table.add_row(ranks, layers_text(memory.blocks), *(decimal(getattr(memory, part)) for part in _PARTS))
    console = plain_console(shown=job is None or job.rank == 0)
    console.print(f"{sizes.layout}\n")
    console.print(f"{options.model}: {parameters:,} parameters, {options.precision}, zero {options.zero}")
    console.print(
        f"{counted(sizes.batch, 'sequence')} of {seq} tokens a step, in {counted(sizes.microbatches, 'microbatch', 'es')}\n"
    )
    console.print("Memory of each rank" + (", with one copy of the weights on this host:" if shares_host else ":"))
    console.print(table)


def _on_cpu(options: Options) -> bool:
    """A run may be planned for GPUs on a machine that has none."""
    return (options.device or choose_device()) == "cpu"
