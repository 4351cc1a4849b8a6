"""Models from the Hugging Face Hub: `hf://owner/repo[@revision][/path/in/repo.onnx]`, or with the revision last.

A file that is in the hub's local cache is used without asking the hub, so whatever has loaded once loads offline.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from trivet.compiler import frontend
from trivet.compiler.cache import Cache
from trivet.compiler.frontend import Model
from trivet.errors import ModelError, UsageError
from trivet.support.extras import needs

with needs("hub", "Loading an hf:// model"):
    import huggingface_hub as hf
    from huggingface_hub import constants, errors

_REPO, _PATH = r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)", r"(?P<path>[^@]+\.onnx)"
_ADDRESSES = (
    # The hub's own form, where a revision's slashes are written as %2F unless it is a pull request or a conversion.
    rf"{_REPO}@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%-]+)/{_PATH}",
    rf"{_REPO}(?:/|/{_PATH})?(?:@(?P<revision>[\w./%-]+)(?<!\.onnx))?",
)
_FOLDER = rf"{_REPO}(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[\w.%-]+))?/(?P<path>[^@]+?)/?"
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")


class HubError(ModelError):
    """The hub can't be reached, or does not give what was asked for."""


def read_model(address: str) -> Model:
    repo, name = _parse(address)
    name, path = repo.find_model(name)
    commit = replace(repo, revision=path.parents[name.count("/")].name)  # Data must match the graph, if a branch moves.

    def locate(location: str) -> Path:
        if found := commit.fetch_first([posixpath.join(posixpath.dirname(name), location)]):
            return found[1]
        raise HubError(f"{repo} keeps weights in {location!r}, which is missing. Ask its owner to upload that file.")

    return frontend.read_model(path, Cache(), name=repo.address(name), locate=locate)


def find_tokenizer(address: str) -> Path | None:
    """The tokenizer.json beside the model, else at the top of its repository."""
    repo, name = _parse(address)
    name, _ = repo.find_model(name)
    found = repo.fetch_first([posixpath.join(posixpath.dirname(name), "tokenizer.json"), "tokenizer.json"])
    return found[1] if found else None


def open_repository(address: str) -> tuple["Repository", str, str | None]:
    """The repository, the folder in it that the address names, and the ONNX file there if it names one."""
    if (match := re.fullmatch(_FOLDER, address)) and not match["path"].endswith(".onnx"):
        repo, within, name = _Repo(match["repo"], unquote(match["revision"] or "main")), match["path"], ""
    else:
        repo, path = _parse(address)
        within, name = posixpath.split(path or "")
    return Repository(repo, within), within, name or None


class Repository:
    """A model of many files. They all come from the commit that the first came from, in case a branch moves."""

    def __init__(self, repo: "_Repo", within: str) -> None:
        self._named = self._repo = repo
        self._loaded_before = any(repo.has_cached(posixpath.join(each, "tokenizer.json")) for each in (within, ""))

    def address(self, name: str = "") -> str:
        return self._named.address(name)

    def has(self, name: str) -> bool:
        return self._repo.holds(name, loaded_before=self._loaded_before)

    def fetch(self, name: str) -> Path:
        if not (found := self._repo.fetch_first([name])):
            raise HubError(f"{self._named} needs the file {name!r}, which is missing. Ask its owner to upload it.")
        self._repo = replace(self._repo, revision=found[1].parents[name.count("/")].name)
        return found[1]


@dataclass(frozen=True)
class _Repo:
    name: str
    revision: str

    def __str__(self) -> str:
        return self.address()

    def address(self, path: str = "") -> str:
        return f"hf://{self.name}{path and '/'}{path}" + ("" if self.revision == "main" else f"@{self.revision}")

    def find_model(self, name: str | None) -> tuple[str, Path]:
        """The file `name`; without one, a file with a usual name, else the only ONNX file."""
        cache, key = Cache(), hashlib.sha256(self.address().encode()).hexdigest()
        listed = cache.get("hub", key)  # There is no listing offline, so the name that it found is cached.
        if found := self.fetch_first([name] if name else [*_USUAL_NAMES, *([listed.decode()] if listed else [])]):
            return found
        choices = self._list_models()
        if name is None and len(choices) == 1 and (found := self.fetch_first(choices)):
            cache.put("hub", key, choices[0].encode())
            return found
        missing = f"Found no {name or ' or '.join(_USUAL_NAMES)} in {self}."
        if choices:
            raise HubError(f"{missing} Choose one of:" + "".join(f"\n  {self.address(choice)}" for choice in choices))
        raise HubError(
            f"{missing} Check that it holds an ONNX export, and name it: {self.address('path/to/file.onnx')}"
        )

    def fetch_first(self, names: Sequence[str]) -> tuple[str, Path] | None:
        """The first of these files that is cached, else the first that the hub has."""
        with self._translating_errors():
            for name in names:
                if isinstance(cached := hf.try_to_load_from_cache(self.name, name, revision=self.revision), str):
                    return name, Path(cached)
            for name in filter(self._has, names):
                return name, Path(hf.hf_hub_download(self.name, name, revision=self.revision))
        return None

    def holds(self, name: str, *, loaded_before: bool) -> bool:
        """Whether there is such a file. That there is none is remembered, for a later load that may be offline."""
        cache, key = Cache(), hashlib.sha256(f"no {self.address(name)}".encode()).hexdigest()
        if self.has_cached(name):
            return True
        if loaded_before and (constants.HF_HUB_OFFLINE or cache.get("hub", key)):
            return False
        with self._translating_errors():
            if not (found := self._has(name)):
                cache.put("hub", key, b"absent")
            return found

    def has_cached(self, name: str) -> bool:
        with self._translating_errors():
            return isinstance(hf.try_to_load_from_cache(self.name, name, revision=self.revision), str)

    def _has(self, name: str) -> bool:
        """Ask without retries. A download would retry for a long time before it reported an unreachable hub."""
        url = hf.hf_hub_url(self.name, name, revision=self.revision)
        try:
            hf.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            return False
        return True

    def _list_models(self) -> list[str]:
        with self._translating_errors():
            try:
                files = hf.list_repo_files(self.name, revision=self.revision)
            except errors.HfHubHTTPError:  # Some mirrors serve files but no listing.
                return []
        return sorted(name for name in files if name.endswith(".onnx"))

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError:
            raise HubError(
                f"hf://{self.name} has no revision {self.revision!r}. Check its branches and tags."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise HubError(
                f"{self} does not exist, or is private or gated. Check the name, or log in with `hf auth login`."
            ) from None
        except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            on_disk = isinstance(error, OSError) and error.filename is not None
            remedy = "Set HF_HOME to a writable folder" if on_disk else "Check the connection and HF_HUB_OFFLINE"
            raise HubError(
                f"Can't download {self} from the Hugging Face Hub: {cause.rstrip('.')}. "
                f"{remedy}, or give the path of a local copy."
            ) from error


def _parse(address: str) -> tuple[_Repo, str | None]:
    for form in _ADDRESSES:
        if match := re.fullmatch(form, address):
            return _Repo(match["repo"], unquote(match["revision"] or "main")), match["path"]
    raise UsageError(f"{address!r} is not of the form hf://owner/repo[@revision][/path/in/repo.onnx].")
