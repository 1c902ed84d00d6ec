"""Train SCALER on ETTh1 and share it, on one device or several: `accelerate launch examples/train_scaler.py`.

The model is trained on the whole file. For scores on the standard test split, run `hf-ts benchmark ETTh1`.
"""

import argparse

from accelerate import PartialState
from huggingface_hub import hf_hub_download

from hf_ts import Forecaster, check_push

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", help="a table of series (default: ETTh1, from the Hub)")
parser.add_argument("--horizon", type=int, default=96)
parser.add_argument("--llm", help="the Hub id or directory of a decoder (default: GPT-2)")
parser.add_argument("--preset", default="default", choices=["default", "paper"])
parser.add_argument("--max-steps", type=int)
parser.add_argument("--output-dir", default="scaler-etth1")
parser.add_argument("--push-to-hub", metavar="REPO", help="such as org/scaler-etth1; a new repository is private")
options = parser.parse_args()
if options.push_to_hub:
    check_push(options.push_to_hub)  # Fails before training if the push would be rejected.

file = options.file or hf_hub_download("thuml/Time-Series-Library", "ETT-small/ETTh1.csv", repo_type="dataset")
forecaster = Forecaster(options.horizon, "scaler", llm=options.llm, preset=options.preset, max_steps=options.max_steps)
forecaster.fit(file)
forecaster.save_pretrained(options.output_dir)  # Like the push, this acts in the main process only.
if options.push_to_hub:
    forecaster.push_to_hub(options.push_to_hub)

state = PartialState()
state.print(f"Saved to {options.output_dir} from {state.num_processes} process(es). Held-out errors:")
for row in forecaster.report["validation"]:
    state.print(f"  {row['model']}: MASE {row['mase']:.3f}")
state.destroy_process_group()
