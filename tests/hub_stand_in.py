"""The part of the Hub's API that pushing and loading use, served from memory on the loopback interface."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import _cache_assets

USER, ORGANIZATION = "user", "org"
WRITE_TOKEN, READ_TOKEN = "stand-in", "stand-in-read"
_ROLES = {f"Bearer {WRITE_TOKEN}": "write", f"Bearer {READ_TOKEN}": "read"}
_LICENSES = ("apache-2.0", "mit", "cc-by-4.0", "other")
_ORIGINAL_ENDPOINT = constants.ENDPOINT
_INVALID_CREDENTIALS = "Invalid credentials in Authorization header"


@dataclass
class Repository:
    """`files` is the main branch, and `history` has the message and the files of every commit to any branch."""

    private: bool = False
    files: dict[str, bytes] = field(default_factory=dict)
    branches: dict[str, dict[str, bytes]] = field(default_factory=dict)
    history: list[tuple[str, dict[str, bytes]]] = field(default_factory=list)

    @property
    def commit(self) -> str:
        return _compute_commit(self.files)

    def find_files(self, revision: str) -> dict[str, bytes] | None:
        branches = {"main": self.files, **self.branches}
        return (branches | {_compute_commit(files): files for files in branches.values()}).get(revision)


class Hub(ThreadingHTTPServer):
    """Set `commit_status` to make every commit fail with that status."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories: dict[str, Repository] = {}
        self.requests: list[tuple[str, str]] = []
        self.commit_status = 200

    def publish(self, name: str, directory: Path) -> Repository:
        self.repositories[name] = Repository(files={file.name: file.read_bytes() for file in directory.iterdir()})
        return self.repositories[name]

    def environment(self, home: Path) -> dict[str, str]:
        """Return the environment of a subprocess that uses this server and an empty cache in `home`."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        settings = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": WRITE_TOKEN, "NO_PROXY": "127.0.0.1"}
        return inherited | settings | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@contextmanager
def serve_hub() -> Iterator[Hub]:
    with Hub() as hub:
        Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def use_hub(home: Path) -> Iterator[Hub]:
    """Serve a Hub, and point this process's client at it, logged in and with an empty cache in `home`."""
    with serve_hub() as hub, pytest.MonkeyPatch.context() as patch:
        for name in ("HF_ENDPOINT", "HF_TOKEN", "NO_PROXY"):
            patch.setenv(name, hub.environment(home)[name])
        # The client reads its environment once, on import.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.setattr(_cache_assets, "HF_ASSETS_CACHE", str(home / "assets"))
        # `endpoint` is set by the constructor. As a property it also redirects the clients that libraries cache.
        endpoint = property(lambda _: hub.url, lambda client, _: vars(client).update(endpoint=_ORIGINAL_ENDPOINT))
        patch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, raising=False)
        yield hub


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        path = self._record_request()
        if path == "/api/whoami-v2":
            if (role := self._get_role()) is None:
                return self._refuse(401, _INVALID_CREDENTIALS)
            return self._reply(
                {"name": USER, "orgs": [{"name": ORGANIZATION}], "auth": {"accessToken": {"role": role}}}
            )
        name, rest = re.fullmatch(r"(?:/api/models)?/([^/]+(?:/[^/]+)?)(.*)", path).groups()
        repository = self.server.repositories.get(name)
        if self._get_role() is None and (repository is None or repository.private):
            return self._refuse(401, "Invalid username or password.", "RepoNotFound")
        if repository is None:
            return self._refuse(404, "Repository not found", "RepoNotFound")
        if rest.startswith("/auth-check"):
            return self._reply({}) if self._check_write_access(name) else None
        if (files := repository.find_files(rest.split("/")[2] if rest else "main")) is None:
            return self._refuse(404, "Invalid rev id", "RevisionNotFound")
        commit = _compute_commit(files)
        if rest.startswith("/tree/"):
            entries = [{"path": file, "size": len(data), "oid": _compute_digest(data)} for file, data in files.items()]
            return self._reply([entry | {"type": "file"} for entry in entries])
        if path.startswith("/api/"):
            siblings = [{"rfilename": file} for file in files]
            return self._reply({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})
        if (data := files.get(rest.split("/", 3)[3])) is None:
            return self._reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._reply(data, headers={"ETag": f'"{_compute_digest(data)}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def do_POST(self) -> None:
        path, body = self._record_request(), self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self._validate_card(json.loads(body)["content"])
        if path == "/api/repos/create":
            return self._create_repository(json.loads(body))
        name, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/(.*)", path).groups()
        if not self._check_write_access(name):
            return None
        repository = self.server.repositories[name]
        if action == "branch":
            if repository.find_files(revision) is not None:
                return self._refuse(409, "Reference already exists")
            repository.branches[revision] = dict(repository.files)
            return self._reply({})
        if action == "preupload":
            reply = {"uploadMode": "regular", "shouldIgnore": False}
            return self._reply({"files": [reply | {"path": file["path"]} for file in json.loads(body)["files"]]})
        return self._commit(name, revision, [json.loads(line) for line in body.splitlines()])

    def _validate_card(self, content: str) -> None:
        metadata = yaml.safe_load(content.split("---\n")[1]) if content.startswith("---\n") else {}
        errors = [] if metadata.get("license", "mit") in _LICENSES else [f'"license" must be one of {_LICENSES}']
        for key in ("base_model", "datasets"):
            values = [metadata[key]] if isinstance(metadata.get(key), str) else metadata.get(key, [])
            errors += [f'"{key}" is not a valid id' for value in values if not re.fullmatch(r"\w[\w./-]*", value)]
        self._reply({"errors": [{"message": error} for error in errors], "warnings": []}, 400 if errors else 200)

    def _create_repository(self, request: dict) -> None:
        name = f"{request['organization'] or USER}/{request['name']}"
        if not self._check_write_access(name):
            return None
        url = f"{self.server.url}/{name}"
        if name in self.server.repositories:
            return self._reply({"error": "You already created this model repo", "url": url}, 409)
        self.server.repositories[name] = Repository(private=request.get("visibility") == "private")
        return self._reply({"url": url})

    def _commit(self, name: str, revision: str, operations: list[dict]) -> None:
        if self.server.commit_status != 200:
            return self._refuse(self.server.commit_status, "The commit was rejected")
        repository = self.server.repositories[name]
        files = repository.find_files(revision)
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        repository.history.append((operations[0]["value"]["summary"], dict(files)))
        commit = _compute_commit(files)
        return self._reply({"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit})

    def _record_request(self) -> str:
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        return path

    def _get_role(self) -> str | None:
        return _ROLES.get(self.headers["Authorization"])

    def _check_write_access(self, name: str) -> bool:
        """Return whether the request may write to the repository `name`, after replying with an error if not."""
        if self._get_role() is None:
            self._refuse(401, _INVALID_CREDENTIALS)
        elif self._get_role() != "write" or name.partition("/")[0] not in (USER, ORGANIZATION):
            self._refuse(403, "You don't have the rights to write to this namespace")
        else:
            return True
        return False

    def _refuse(self, status: int, message: str, code: str | None = None) -> None:
        self._reply({"error": message}, status, {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}))

    def _reply(self, content: object, status: int = 200, headers: dict[str, str] | None = None) -> None:
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """Log nothing."""


def _compute_commit(files: dict[str, bytes]) -> str:
    return _compute_digest(repr(sorted(files.items())).encode())


def _compute_digest(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()
