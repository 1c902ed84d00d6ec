"""Pretrain the `base` checkpoint on synthetic series.

    accelerate launch examples/pretrain_base.py --output_dir base

Every field of `BasePretrainingArguments` is an option. The defaults take about 17 minutes on one CPU core.
"""

import torch
from transformers import HfArgumentParser, set_seed

from hf_ts.data.synthetic import SyntheticSeries
from hf_ts.models.curve_transformer import CurveTransformerConfig, CurveTransformerForPrediction
from hf_ts.training.base_pretraining import BasePretrainer, BasePretrainingArguments


def main() -> None:
    parser = HfArgumentParser(BasePretrainingArguments)
    parser.set_defaults(bf16=torch.cuda.is_available())
    (arguments,) = parser.parse_args_into_dataclasses()
    set_seed(arguments.seed)
    model = CurveTransformerForPrediction(CurveTransformerConfig())
    trainer = BasePretrainer(model, arguments, train_dataset=SyntheticSeries())
    trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
