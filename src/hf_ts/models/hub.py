"""The one routine that uploads to the Hugging Face Hub. Task classes, pipelines, models and trainers all call it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from httpx2 import HTTPError
from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, ModelCardData
from huggingface_hub.errors import (
    HFValidationError,
    LocalTokenNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_ts.errors import InputError, format_option
from hf_ts.models.checkpoint_files import AUTO_MAP_NAME, CARD_NAME, is_shareable_file, is_weights_file
from hf_ts.models.checkpoint_io import suppress_logging
from hf_ts.models.model_card import is_hub_repository, write_model_card


def check_push(
    repo_id: str,
    *,
    private: bool | None = True,
    license: str | None = None,
    token: str | bool | None = None,
    create_pr: bool = False,
) -> str:
    """Validate a push without changing anything on the Hub, so that it can be done before training.

    The arguments are those of `push_checkpoint`.

    Returns:
        The full repository id, `owner/name`.

    Raises:
        InputError: The id or the license is invalid, the token is missing or has no write access, the Hub is
            unreachable, or the push is private and the repository is public.
    """
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(f"{repo_id!r} is not a repository id of the form owner/name. {error}") from error
    api = _get_client()
    with _wrap_hub_errors(repo_id):
        account = api.whoami(token, cache=True)  # The Hub limits the rate of this request strictly.
        repo_id = repo_id if "/" in repo_id else f"{account['name']}/{repo_id}"
        _check_license(license)
        role = account.get("auth", {}).get("accessToken", {}).get("role")
        if role == "read":
            raise InputError(f"The token cannot write to {repo_id!r}. Run `hf auth login` with a write token.")
        owner = repo_id.partition("/")[0]
        is_member = owner.lower() in [entity["name"].lower() for entity in (account, *account.get("orgs", []))]
        try:
            repository = api.model_info(repo_id, token=token)
        except RepositoryNotFoundError:
            if is_member:
                return repo_id
            raise InputError(
                f"The account {account['name']!r} cannot create {repo_id!r}: it is not a member of {owner!r}."
            ) from None
        _check_visibility(repo_id, private, bool(repository.private))
        if not create_pr and (role == "fineGrained" or not is_member):
            api.auth_check(repo_id, token=token, write=True)
    return repo_id


def push_checkpoint(
    model: Any,
    repo_id: str,
    *,
    private: bool | None = True,
    license: str | None = None,
    token: str | bool | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    tags: Sequence[str] | str | None = None,
    datasets: Sequence[str] | str | None = None,
    base_model: str | None = None,
    metrics: Mapping[str, float] | None = None,
    **save_options: Any,
) -> CommitInfo:
    """Upload a model's config, weights and card in one commit, from a temporary directory that nothing else writes.

    A `README.md` in the repository that someone wrote or edited is kept, with a warning.

    Args:
        model: A model of this package, or a `PeftModel` that wraps one.
        repo_id: `owner/name`, or a name in the token's own namespace.
        private: Unless False, a new repository is private and an existing public one is refused.
        license: A license id that the Hub lists, such as `apache-2.0`.
        token: A Hub token. The default is that of `hf auth login` or `HF_TOKEN`.
        commit_message, commit_description: The commit's title and body.
        revision: The branch to commit to, which is created if it does not exist.
        create_pr: Open a pull request instead of committing to the branch.
        tags, datasets, base_model, metrics: Metadata for the card, as in `write_model_card`.
        save_options: Keywords of `model.save_pretrained`, such as `max_shard_size`.
    """
    repo_id = check_push(repo_id, private=private, license=license, token=token, create_pr=create_pr)
    api = _get_client()
    with TemporaryDirectory() as temporary, suppress_logging():
        directory = Path(temporary, "checkpoint")
        model.save_pretrained(directory, **save_options)
        _check_adapter_base(directory / ADAPTER_CONFIG_NAME)
        names = sorted(path.name for path in directory.iterdir() if is_shareable_file(path.name))
        card_path = directory / CARD_NAME
        card_path.unlink(missing_ok=True)  # PEFT saves a blank template.
        with _wrap_hub_errors(repo_id):
            api.create_repo(repo_id, token=token, private=private is not False, exist_ok=True)
            # Someone else may have created the repository since `check_push`.
            repository = api.model_info(repo_id, token=token)
            _check_visibility(repo_id, private, bool(repository.private))
            if revision is not None:
                if not (create_pr or revision.startswith("refs/pr/")):
                    api.create_branch(repo_id, branch=revision, token=token, exist_ok=True)
                repository = api.model_info(repo_id, revision=revision, token=token)
            remote_names = [file.rfilename for file in repository.siblings or []]
            if CARD_NAME in remote_names:
                cache_dir = Path(temporary, "cache")
                remote = api.hf_hub_download(repo_id, CARD_NAME, revision=revision, token=token, cache_dir=cache_dir)
                card_path.write_bytes(Path(remote).read_bytes())
        metadata: dict[str, Any] = {"tags": tags, "datasets": datasets, "base_model": base_model, "metrics": metrics}
        if write_model_card(model, directory, license, repo_id=repo_id, **metadata):
            names.append(CARD_NAME)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, directory / name) for name in names),
            *(CommitOperationDelete(name) for name in _find_stale_weights(remote_names, names)),
        ]
        with _wrap_hub_errors(repo_id):
            return api.create_commit(
                repo_id,
                operations,
                commit_message=commit_message or f"Upload {type(model).__name__}",
                commit_description=commit_description,
                token=token,
                revision=revision,
                create_pr=create_pr,
            )


def _check_adapter_base(config_path: Path) -> None:
    """Refuse an adapter that names its base model by a local path, which it would reveal and no one could load."""
    if config_path.exists() and not is_hub_repository(json.loads(config_path.read_bytes())["base_model_name_or_path"]):
        raise InputError(
            "This PEFT adapter's base model is not on the Hub. Push the base model and train the adapter on the copy "
            "from the Hub, or push the result of `merge_and_unload()`."
        )


def _find_stale_weights(remote_names: list[str], uploaded_names: list[str]) -> list[str]:
    """Return the weights files of an earlier push with other sharding, which could be loaded instead of the new."""
    if AUTO_MAP_NAME not in remote_names or not any(map(is_weights_file, uploaded_names)):
        return []
    return [name for name in remote_names if is_weights_file(name) and name not in uploaded_names]


def _check_visibility(repo_id: str, private: bool | None, is_repository_private: bool) -> None:
    if private is not False and not is_repository_private:
        raise InputError(
            f"The repository {repo_id!r} exists and is public, but the push is private. Choose another repository, "
            f"or publish the model with {format_option('private', False)}."
        )


def _check_license(license: str | None) -> None:
    if license is None:
        return
    try:
        ModelCard(f"---\n{ModelCardData(license=license).to_yaml()}\n---\n").validate()
    except ValueError as error:
        raise InputError(
            f"{format_option('license')} is {license!r}, which is not a license id on the Hub, such as 'apache-2.0', "
            "'mit' or 'cc-by-4.0'."
        ) from error


@cache
def _get_client() -> HfApi:
    """Return the shared client, which holds the cache of `whoami`."""
    return HfApi()


@contextmanager
def _wrap_hub_errors(repo_id: str) -> Iterator[None]:
    """Convert the Hub's refusals and connection failures to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except LocalTokenNotFoundError as error:
        raise InputError(f"Pushing to {repo_id!r} requires a token. Run `hf auth login`, or set HF_TOKEN.") from error
    except (HTTPError, OfflineModeIsEnabled, ValueError) as error:  # Invalid card metadata raises `ValueError`.
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = " Run `hf auth login` with a token that has write access." if status in (401, 403) else ""
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise InputError(f"The push to {repo_id!r} failed: {reason}.{remedy}") from error
