"""`hf-ts embed`."""

from hf_ts.cli.messages import print_message
from hf_ts.cli.options import File, Model, Output, ReadingOptions, RunOptions, SharingOptions, check_destinations
from hf_ts.data.io.output import write_table
from hf_ts.tasks.embedding.embedder import Embedder


def embed(
    file: File,
    run: RunOptions,
    reading: ReadingOptions,
    sharing: SharingOptions,
    model: Model = None,
    output: Output = None,
) -> None:
    """Write one vector for each series of FILE, from the encoder of --model or from one pre-trained on FILE."""
    check_destinations([file], [output], sharing=sharing)
    embedder = Embedder(**run.get_task_options(sharing.save)) if model is None else run.load_task(Embedder, model)
    table = embedder.read(file, **vars(reading))
    print_message(table.summary)
    if model is None:
        embedder.fit_tables([table])
    sharing.save_model(embedder)
    write_table(embedder.predict_table(table), output)
    sharing.push_model(embedder)
