"""Repositories on the Hugging Face Hub. Slow to import, so only downloads import this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from prism.errors import ModelError
from prism.progress import Progress, silent


class HubRepo:
    """The latest commit of a repository. `files` gives the size of each of its files."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._api = HfApi(library_name="prism")
        with self._explained():
            self._commit = self._api.model_info(name, timeout=30).sha
            tree = self._api.list_repo_tree(name, revision=self._commit, recursive=True)
            self.files = {item.path: item.size for item in tree if isinstance(item, RepoFile)}

    def download(self, files: Sequence[str], folder: Path, progress: Progress = silent) -> None:
        """Put files under `folder`. Those in the hub library's own cache are copied from there."""
        if missing := [file for file in files if file not in self.files]:
            raise ModelError(f"The repository {self.name} lacks the file {missing[0]!r}.")
        stage, done = f"Downloading {self.name}", 0
        total = sum(self.files[file] for file in files)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if done < total:
                progress(stage, done, total)

        for file in files:
            advance(0)
            end = done + self.files[file]
            with self._explained():
                self._api.hf_hub_download(
                    self.name,
                    file,
                    revision=self._commit,
                    local_dir=folder,
                    tqdm_class=_hidden_bar(advance),
                )
            done = end
        progress(stage, total, total)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN to an access token."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{self.name} is neither a local path nor a repository on the Hugging Face Hub. "
                "If it is private, set HF_TOKEN to an access token."
            ) from error
        except JSONDecodeError as error:
            raise ModelError(
                f"Cannot download {self.name}: {self._api.endpoint} does not answer as the Hub "
                "does. Check HF_ENDPOINT and any proxy."
            ) from error
        # Xet reports failures as RuntimeError, and the library's own checks as ValueError.
        except (httpx.HTTPError, httpx.InvalidURL, OSError, RuntimeError, ValueError) as error:
            raise ModelError(f"Cannot download {self.name}: {error}") from error


def _hidden_bar(advance: Callable[[int], None]) -> type[tqdm]:
    """The hub library reports progress only to a tqdm class. This one draws nothing."""

    class HiddenBar(tqdm):
        monitor_interval = 0

        def __init__(self, **options: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> None:
            advance(n)

        def update_transfer(self, *arguments: Any, **options: Any) -> None:
            """Without this, Xet downloads count their network traffic on a second bar."""

        set_transfer_postfix_str = update_transfer

    return HiddenBar
