"""Pre-train a WinoTS encoder, on one device or several: `accelerate launch examples/pretrain_winots.py`.

With no file it trains on a synthetic corpus. The result opens with `AutoModel`, and with `--init` in any command.
"""

import argparse

import torch

from hf_ts import WinoTSConfig, WinoTSForPreTraining
from hf_ts.data.reading import read_table
from hf_ts.data.standardising import standardised
from hf_ts.models.winots.synthetic import synthetic_corpus
from hf_ts.training.distillation import DistillationArguments, DistillationTrainer, pretraining_windows

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a table of series")
parser.add_argument("--output-dir", default="winots-encoder")
parser.add_argument("--max-steps", type=int, default=300)
options = parser.parse_args()

series = read_table(options.file).series if options.file else synthetic_corpus(num_series=1000, length=512)
args = DistillationArguments(options.output_dir, max_steps=options.max_steps, use_cpu=not torch.cuda.is_available())
torch.manual_seed(args.seed)
model = WinoTSForPreTraining(WinoTSConfig(context_length=336))
windows = pretraining_windows(standardised(series), model.config.context_length)
trainer = DistillationTrainer(model, args, train_dataset=windows)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    print(f"Saved to {options.output_dir} from {args.world_size} process(es). Teacher: {trainer.teacher_figures}")
trainer.accelerator.end_training()
