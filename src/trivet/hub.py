"""Models named `hf://owner/repo[/path/in/repo.onnx][@revision]`, from the Hugging Face Hub.

A file that is in the hub's local cache is used without asking the hub, so whatever has loaded once loads offline.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from trivet.compiler.cache import Cache
from trivet.errors import ModelError, UsageError
from trivet.extras import needs

with needs("hub", "Loading an hf:// model"):
    import huggingface_hub as hf
    from huggingface_hub import constants, errors

_ADDRESS = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)(?:/|/([^@]+\.onnx))?(?:@([\w./-]+)(?<!\.onnx))?")
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")


class HubError(ModelError):
    """The hub can't be reached, or does not give what was asked for."""


def read_model(address: str) -> onnx.ModelProto:
    """The model, with its external data read in: the hub's cache holds symlinks, which ONNX's loader refuses."""
    repo, name = _parse(address)
    name, path = repo.find_model(name)
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{name} in {repo} is not an ONNX model. Name another file of the repository.") from None
    commit = replace(repo, revision=path.parents[name.count("/")].name)  # Data must match the graph, if a branch moves.
    for tensor in filter(uses_external_data, _tensors(model)):
        _embed(tensor, commit, posixpath.dirname(name))
    return model


def find_tokenizer(address: str) -> Path | None:
    """The tokenizer.json beside the model, else at the top of its repository."""
    repo, name = _parse(address)
    name, _ = repo.find_model(name)
    found = repo.fetch_first([posixpath.join(posixpath.dirname(name), "tokenizer.json"), "tokenizer.json"])
    return found[1] if found else None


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
        listed = cache.get("hub", key)  # There is no listing offline, so its outcome is kept.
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
        with self._explaining():
            for name in names:
                if isinstance(cached := hf.try_to_load_from_cache(self.name, name, revision=self.revision), str):
                    return name, Path(cached)
            for name in filter(self._has, names):
                return name, Path(hf.hf_hub_download(self.name, name, revision=self.revision))
        return None

    def _has(self, name: str) -> bool:
        """Ask once. A download would retry for a long time before it reported an unreachable hub."""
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
        with self._explaining():
            try:
                files = hf.list_repo_files(self.name, revision=self.revision)
            except errors.HfHubHTTPError:  # Some mirrors serve files but no listing.
                return []
        return sorted(name for name in files if name.endswith(".onnx"))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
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
            raise HubError(
                f"Can't download {self} from the Hugging Face Hub: {cause.rstrip('.')}. "
                "Check the connection and HF_HUB_OFFLINE, or give the path of a local copy."
            ) from error


def _parse(address: str) -> tuple[_Repo, str | None]:
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise UsageError(f"{address!r} is not of the form hf://owner/repo[/path/in/repo.onnx][@revision].")
    repo, name, revision = match.groups()
    return _Repo(repo, revision or "main"), name


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor at any depth: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)


def _embed(tensor: onnx.TensorProto, repo: _Repo, folder: str) -> None:
    subject = f"The data of tensor {tensor.name!r} in hf://{repo.name}"
    try:
        info = ExternalDataInfo(tensor)
    except ValueError as error:
        raise ModelError(f"{subject} is described wrongly ({error}). Export the model again.") from None
    location = posixpath.normpath(info.location)
    if location.split("/")[0] in ("", ".."):
        raise ModelError(f"{subject} lies outside the model's folder, at {location!r}. Export the model again.")
    found = repo.fetch_first([posixpath.join(folder, location)])
    if found is None:
        raise HubError(f"{subject} should be in {location!r}, which is missing. Ask its owner to upload that file.")
    start, size = info.offset or 0, found[1].stat().st_size
    if start + (info.length or 0) > size:
        raise ModelError(f"{subject} lies beyond the end of {location!r}. Export the model again.")
    with found[1].open("rb") as file:
        file.seek(start)
        tensor.raw_data = file.read(info.length)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
