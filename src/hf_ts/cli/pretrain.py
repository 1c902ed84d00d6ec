"""`hf-ts pretrain`."""

from typing import Annotated

import typer

from hf_ts.cli.messages import print_message
from hf_ts.cli.options import ReadingOptions, RunOptions, SharingOptions, check_destinations
from hf_ts.errors import InputError
from hf_ts.tasks.embedding.embedder import Embedder, read_unlabeled

Files = Annotated[list[str], typer.Argument(help="Tables, whose columns may differ.", metavar="FILE...")]


def pretrain(files: Files, run: RunOptions, reading: ReadingOptions, sharing: SharingOptions) -> None:
    """Pre-train a WinoTS encoder on unlabeled series, for embed or for another command's --init."""
    if sharing.save is None and sharing.push_to_hub is None:
        raise InputError("The encoder would be discarded. Pass --save DIR or --push-to-hub REPO.")
    check_destinations(files, sharing=sharing)
    embedder = Embedder(**run.get_task_options(sharing.save))
    tables = [read_unlabeled(file, **vars(reading)) for file in files]
    print_message("\n".join(table.summary for table in tables))
    statistics = embedder.fit_tables(tables).report["pretraining"]
    print_message(f"Pre-trained for {statistics['steps']} steps.")
    if "teacher_information" in statistics:
        print_message(
            f"The teacher uses {statistics['prototypes_used']:.0f} of {embedder.model.config.num_prototypes} "
            f"prototypes, which hold {statistics['teacher_information']:.2f} nats about a window (0 is collapse)."
        )
    sharing.save_model(embedder)
    sharing.push_model(embedder)
