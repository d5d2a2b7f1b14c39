"""Downloads from Hugging Face: a checkpoint's files, a GGUF model by its tag, or only that one's header.

The hub's library is slow to import and not needed for local files, so each function imports it.
"""

import contextlib
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_core.errors import SetupError
from kvrelay_core.gguf import choice
from kvrelay_core.gguf.header import Header, open_local, read_header
from kvrelay_core.tensor_names import MERGE_ADVICE

_FIRST_RANGE_BYTES = 1 << 18


def download(repository: str, names: list[str], revision: str | None = None) -> Path:
    """Return the commit's folder. The first of the files must exist."""
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    with _as_setup_error(repository, revision):
        try:
            # The commit is the one that the first file is from. A mirror may name a newer one that it lacks.
            first = huggingface_hub.hf_hub_download(repository, names[0], revision=revision, tqdm_class=NoBar)
        except RemoteEntryNotFoundError:
            refuse_if_no_checkpoint(repository, revision)
            raise
        return Path(
            huggingface_hub.snapshot_download(
                repository, allow_patterns=names, revision=Path(first).parent.name, tqdm_class=NoBar
            )
        )


def download_more(repository: str, snapshot: Path, names: list[str]) -> None:
    """Into a folder that `download` gave, with a progress bar. The commit need not have these files."""
    import huggingface_hub

    with _as_setup_error(repository):
        huggingface_hub.snapshot_download(repository, allow_patterns=names, revision=snapshot.name)


def refuse_if_no_checkpoint(repository: str, revision: str | None) -> None:
    """For when a repository lacks a file, to say why if it has only an adapter or GGUF files."""
    names = []
    with contextlib.suppress(SetupError), _as_setup_error(repository):  # the caller names the missing file
        names = _list_files(repository, revision)
    if any(re.fullmatch(r"(?!adapter_).*\.safetensors|pytorch_model.*\.bin", name) for name in names):
        return
    if models := choice.models_in(names):
        tags = ", ".join(choice.tags_of(models))
        raise SetupError(f"{repository} has only GGUF files; give {repository}:TAG, with one of {tags}")
    if "adapter_config.json" in names:
        raise SetupError(f"{repository} has only an adapter; {MERGE_ADVICE}")


@dataclass(frozen=True)
class HubGguf:
    """A GGUF model at one commit of a repository. It may be in the cache, in whole or in part."""

    repository: str
    snapshot: Path  # the commit's folder in the cache
    name: str  # within the repository

    @classmethod
    def find(cls, model: str, revision: str | None = None) -> "HubGguf":
        """`model` is owner/repo:TAG. If the hub can't be asked, the cache's newest such file serves.

        Only the hub knows where a branch or a tag points, so a `revision` must then be a commit.
        """
        from huggingface_hub import constants, file_download, get_hf_file_metadata, hf_hub_url

        repository, _, tag = model.partition(":")
        with _as_setup_error(model, revision):
            folder = file_download.repo_folder_name(repo_id=repository, repo_type="model")
            snapshots = Path(constants.HF_HUB_CACHE, folder, "snapshots")
            try:
                names = _list_files(repository, revision)
            except Exception:
                cached = [path for path in snapshots.glob("*") if path.name.startswith(revision or "")]
                for snapshot in sorted(cached, key=lambda path: -path.stat().st_mtime):
                    models = choice.models_in(str(path.relative_to(snapshot)) for path in snapshot.rglob("*"))
                    if choice.matching(models, tag):
                        return cls(repository, snapshot, choice.choose(repository, models, tag))
                raise
            name = choice.choose(repository, choice.models_in(names), tag)
            commit = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).commit_hash
            if not commit:
                raise ValueError(f"its answer for {name} names no commit")
            return cls(repository, snapshots / commit, name)

    def header(self) -> Header:
        """Its paths are where `download` puts the parts."""
        return read_header(self.snapshot / self.name, self._open)

    def download(self, header: Header) -> None:
        from huggingface_hub import hf_hub_download

        with _as_setup_error(self.repository):
            for path in header.paths:
                if not path.exists():
                    hf_hub_download(self.repository, self._name_of(path), revision=self.snapshot.name)

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self.snapshot))

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[tuple[int, Iterator[bytes]]]:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if path.exists():
            with open_local(path) as opened:
                yield opened
            return
        with _as_setup_error(f"{self.repository}:{self._name_of(path)}"):
            url = hf_hub_url(self.repository, self._name_of(path), revision=self.snapshot.name)
            size = get_hf_file_metadata(url).size or 0
            with contextlib.closing(_read_in_ranges(url, size)) as chunks:
                yield size, chunks


def _list_files(repository: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants, model_info

    info = model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return [file.rfilename for file in info.siblings or []]


def _read_in_ranges(url: str, size: int) -> Generator[bytes, None, None]:
    """Each range is about as long as all before it, so a header takes few requests and little to spare."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    start = 0
    while start < size:
        end = min(2 * start + _FIRST_RANGE_BYTES, size)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=timeout
        ) as reply:
            reply.raise_for_status()
            yield from reply.iter_bytes()
        start = end if reply.status_code == 206 else size  # a mirror may ignore the range, and send it all


@contextlib.contextmanager
def _as_setup_error(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # the hub's, its HTTP client's or the disk's
        reason = " ".join(str(error).split())
        wanted = f"its --revision {revision}" if revision else "it"
        raise SetupError(
            f"{name} is not a folder, and Hugging Face did not supply {wanted}: {reason}"
        ) from None
