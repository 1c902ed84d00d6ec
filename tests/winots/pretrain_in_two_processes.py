"""Run by `test_winots_training.py` under `accelerate launch`: pre-trains, and saves this process's state."""

import sys

import torch
from safetensors.torch import save_file

from hf_ts import WinoTSConfig, WinoTSForPreTraining
from hf_ts.data.standardising import standardised
from hf_ts.models.winots.synthetic import synthetic_corpus
from hf_ts.training.distillation import DistillationArguments, pretrain

output_directory = sys.argv[1]
args = DistillationArguments(output_dir=output_directory, max_steps=3, per_device_train_batch_size=8, use_cpu=True)
model, logits = WinoTSForPreTraining(WinoTSConfig(context_length=32)), []
model.objective.teacher_head.register_forward_hook(lambda _, __, output: logits.append(output.mean((0, 1))))
pretrain(model, standardised(synthetic_corpus(20, 64)), args)
records = {"logits": torch.stack(logits), "world_size": torch.tensor(torch.distributed.get_world_size())}
save_file(model.state_dict() | records, f"{output_directory}/{args.process_index}.safetensors")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
