"""The Hugging Face path: load a dataset and an encoder, fine-tune with LoRA, evaluate, push, and forecast.

python examples/fine_tune_and_share.py org/winots-encoder org/series org/forecaster

The dataset has one row for each series, with its values in the column `target`. `hf-ts pretrain` makes an encoder.
"""

import argparse
from pathlib import Path

import evaluate
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import TrainingArguments, pipeline

from hf_ts import TimeSeriesTrainer, WinoTSForPrediction, check_push

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("encoder", help="the Hub id or directory of a WinoTS checkpoint")
parser.add_argument("dataset", help="the Hub id or directory of a dataset")
parser.add_argument("repo_id", help="the repository to push to; a new one is private")
parser.add_argument("--horizon", type=int, default=12)
parser.add_argument("--max-steps", type=int, default=300)
parser.add_argument("--output-dir", default="fine-tuned")
options = parser.parse_args()
check_push(options.repo_id)

# Evaluation forecasts the last steps of each series, so training must not see them.
series = load_dataset(options.dataset, split="train")
history = series.map(lambda row: {"target": row["target"][: -options.horizon]})

model = WinoTSForPrediction.from_pretrained(options.encoder, prediction_length=options.horizon)  # A new head.
layers = [name for name, module in model.named_modules() if ".backbone." in name and isinstance(module, nn.Linear)]
model = get_peft_model(model, LoraConfig(target_modules=layers, modules_to_save=["head", "quantile_head"]))

mae = evaluate.load(str(Path(__file__).parents[1] / "evaluate_modules" / "mae"))
trainer = TimeSeriesTrainer(
    model,
    TrainingArguments(
        options.output_dir, max_steps=options.max_steps, learning_rate=3e-3, per_device_train_batch_size=64
    ),
    train_dataset=history,
    eval_dataset=series,
    compute_metrics=lambda output: mae.compute(predictions=output.predictions[0], references=output.label_ids),
)
initial_mae = trainer.evaluate()["eval_mae"]
trainer.train()
final_mae = trainer.evaluate()["eval_mae"]

model.merge_and_unload().push_to_hub(options.repo_id, metrics={"mae": final_mae})
print(pipeline("time-series-forecasting", model=options.repo_id)(series[0]["target"]))
print(f"Held-out MAE before and after training: {initial_mae:.4g} {final_mae:.4g}")
