"""`rankwise train --dry-run`: the layout, and each rank's layers and memory, from the model's config alone."""

from rich.filesize import decimal

from rankwise.cli.train_display import counted, layers_text, plain_console
from rankwise.distributed.launch import Job, choose_device
from rankwise.hf.loading import build_model
from rankwise.layout.text import ranks_text
from rankwise.tables import format_table
from rankwise.train.memory import estimate
from rankwise.train.run.optimizer import STATES_A_PARAMETER
from rankwise.train.run.options import Options
from rankwise.train.run.setup import read_schedule, sequence_length, settings_of
from rankwise.train.run.sizes import Sizes

_PARTS = ("weights", "gradients", "optimizer", "activations", "overhead", "total")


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
    rows = [["ranks", "layers", *_PARTS]]
    width = options.tp * sizes.dp
    for position, memory in enumerate(memories):
        ranks = ranks_text(range(position * width, (position + 1) * width))
        rows.append([ranks, layers_text(memory.blocks), *(decimal(getattr(memory, part)) for part in _PARTS)])
    console = plain_console(shown=job is None or job.rank == 0)
    console.print(f"{sizes.layout}\n")
    console.print(f"{options.model}: {parameters:,} parameters, {options.precision}, zero {sizes.zero}")
    microbatches = counted(sizes.microbatches, "microbatch", "es")
    console.print(f"{counted(sizes.batch, 'sequence')} of {seq} tokens a step, in {microbatches}\n")
    shared = ", which share one copy of the weights" if sizes.shares_host and sizes.zero == 3 else ""
    console.print(f"Memory of each of the ranks{shared}, beside what Python and torch take:")
    heading, *lines = format_table(rows, "<<" + ">" * len(_PARTS))
    console.print(heading, style="bold")
    console.print("─" * len(heading), *lines, sep="\n")
