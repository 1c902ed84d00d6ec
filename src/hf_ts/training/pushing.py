"""`Trainer`'s Hub methods, through the package's one push routine."""

import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import HubStrategy

from hf_ts.errors import InputError
from hf_ts.models.hub import check_push, push_checkpoint
from hf_ts.models.model_card import write_model_card

# Keywords of `Trainer.create_model_card` for which our card has no field.
_UNUSED_CARD_KEYWORDS = {"language", "model_name", "tasks", "dataset_args"}


class PushingTrainer(Trainer):
    """Uploads the model and its card, and nothing else that `output_dir` holds.

    Attributes:
        card_metrics: Scores of the current weights on `eval_dataset`, by name, for the card.
    """

    hub_model_id: str | None
    card_metrics: dict[str, float] | None = None

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Validate the login and the repository. The first push creates it."""
        if self.args.hub_strategy not in (HubStrategy.END, HubStrategy.EVERY_SAVE):
            raise InputError(
                f"`hub_strategy` is {self.args.hub_strategy.value!r}, which would upload the optimizer's pickles. "
                "Use 'every_save' or 'end'."
            )
        if self.is_world_process_zero():
            repo_id = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
            self.hub_model_id = check_push(repo_id, **self._get_access_options(token, private))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model to `output_dir`, then upload it. `kwargs` are those of `create_model_card`.

        Returns:
            The `CommitInfo` or, if not `blocking`, a future that holds it. The upload has finished in both cases.
        """
        card_options = self._get_card_options(**kwargs)
        self.save_model(_internal_call=True)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        if not self.is_world_process_zero():
            return None
        if not Path(self.args.output_dir, "README.md").exists():
            self.create_model_card(**kwargs)
        commit = self._push_model(commit_message, revision, **self._get_access_options(token, private), **card_options)
        future: Future = Future()
        future.set_result(commit)
        return commit if blocking else future

    def create_model_card(self, **kwargs: Any) -> None:
        """Write `README.md` in `output_dir`, with `license`, `tags`, `finetuned_from` and `dataset_tags` if given."""
        if self.is_world_process_zero():
            options = self._get_card_options(**kwargs)
            write_model_card(self.model, Path(self.args.output_dir), repo_id=self.hub_model_id, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != HubStrategy.END:
            try:
                message = f"Training in progress, step {self.state.global_step}"
                self._push_model(message, metrics={}, **self._get_access_options())
            except InputError as error:
                warnings.warn(f"{error} Training continues.", stacklevel=2)

    def _push_model(self, commit_message: str | None, revision: str | None = None, **options: Any) -> Any:
        assert self.hub_model_id is not None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        revision = revision or self.args.hub_revision
        return push_checkpoint(
            self.model, self.hub_model_id, commit_message=commit_message, revision=revision, **options
        )

    def _get_access_options(self, token: str | None = None, private: bool | None = None) -> dict[str, Any]:
        private = self.args.hub_private_repo if private is None else private
        return {"token": token or self.args.hub_token, "private": private}

    def _get_card_options(
        self,
        license: str | None = None,
        tags: str | list[str] | None = None,
        finetuned_from: str | None = None,
        dataset_tags: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        **unused: Any,
    ) -> dict[str, Any]:
        if unknown := unused.keys() - _UNUSED_CARD_KEYWORDS:
            raise InputError(f"`{min(unknown)}` is not a keyword of `create_model_card`.")
        options = {"license": license, "tags": tags, "base_model": finetuned_from, "datasets": dataset_tags or dataset}
        return options | {"metrics": self.card_metrics}

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """Save the model alone: the `training_args.bin` that `Trainer` adds would hold local paths and `hub_token`."""
        if self.args.should_save:
            options = {} if state_dict is None else {"state_dict": state_dict}
            self.model.save_pretrained(output_dir or self.args.output_dir, **options)
