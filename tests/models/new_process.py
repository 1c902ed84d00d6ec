"""Run by `test_checkpoints.py`, against the Hub stand-in, on directories with expected outputs beside them."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging


def main(directories: list[Path]) -> None:
    logging.disable_progress_bar()  # Those of downloads.
    assert "hf_ts" not in sys.modules
    without_import = AutoModel.from_pretrained(directories[0], trust_remote_code=True)

    from tiny_models import LLM_ID, assert_same_outputs, outputs_of, tiny_scaler

    import hf_ts

    assert type(without_import) is hf_ts.ScalerForPrediction
    torch.testing.assert_close(outputs_of(without_import), load_file(f"{directories[0]}.expected"), rtol=0, atol=0)
    for directory in directories:
        opened = AutoModel.from_pretrained(directory)
        torch.testing.assert_close(outputs_of(opened), load_file(f"{directory}.expected"), rtol=0, atol=0)
        fields = json.loads((directory / "config.json").read_text())
        auto_map = fields["auto_map"]
        # The first load imported the package, so later ones would no longer go through their checkpoints' own code.
        assert get_class_from_dynamic_module(auto_map["AutoModel"], directory) is type(opened)
        model = getattr(hf_ts, fields["architectures"][0]).from_pretrained(directory)
        model.push_to_hub(f"org/{directory.name}")
        pushed = type(model).from_pretrained(f"org/{directory.name}")
        pushed.load_local_state(model.get_local_state())
        assert_same_outputs(model, pushed)
        print(directory.name)

    by_reference = tiny_scaler(llm=LLM_ID)
    by_reference.save_pretrained("out", push_to_hub=True, repo_id="org/scaler-etth1")
    by_reference.push_to_hub("org/public", private=False)
    assert_same_outputs(by_reference, AutoModel.from_pretrained("org/scaler-etth1"))
    for missing in (
        {"pretrained_model_name_or_path": "org/absent"},
        {"pretrained_model_name_or_path": "org/public", "revision": "v9"},
    ):
        try:
            hf_ts.ScalerForPrediction.from_pretrained(**missing)
        except hf_ts.InputError:
            continue
        raise AssertionError(f"{missing} loaded")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
