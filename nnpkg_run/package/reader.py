"""Open a package directory, a zipped package or a single model as a Package."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import ModelError, UnreadableModelError, UsageError, convert_exceptions
from ..model.formats import is_zip, read_header
from ..model.source import IN_MEMORY_MODEL_NAME, ModelSource
from ..system.temporary_files import make_temporary_directory
from .manifest import MANIFEST, Manifest, read_config, read_manifest
from .zip_archive import extract_package


@dataclass(frozen=True, eq=False)
class Package:
    """An open package. A single model is represented as a package with one model and no `root`."""

    path: Path  # as the user gave it
    root: Path | None  # the directory that contains `metadata/`
    manifest: Manifest
    config: dict[str, str] = field(default_factory=dict)
    extracted_directory: Path | None = None  # the temporary directory that a zip was extracted into
    model_source: ModelSource | None = None  # set if the model was passed as bytes or as a ModelSource

    def get_model_source(self, index: int) -> ModelSource:
        """Return the source of model `index`."""
        if self.model_source:
            return self.model_source
        path = self.manifest.models[index]
        # The path is absolute because an engine may reopen the file after the working directory has changed.
        return ModelSource(path.absolute(), self.get_display_name(path))

    def get_setting(self, key: str) -> str | None:
        """Return a config value, or None. As in onert, an environment variable overrides the config file."""
        return os.environ.get(key) or self.config.get(key)

    def get_display_name(self, file: Path) -> str:
        """Return the name of `file` for messages, with a zip's own path in place of its temporary directory."""
        return str(self.path / file.relative_to(self.root)) if self.root else str(file)


@contextmanager
def open_package(model: Path | bytes | ModelSource) -> Iterator[Package]:
    """Yield `model` as a Package. A zip is extracted into a temporary directory, which is removed on exit."""
    if not isinstance(model, Path):
        yield _wrap_model_source(model)
    elif not model.exists():
        raise UnreadableModelError(f"{model} does not exist")
    elif model.is_dir():
        yield _read_package_directory(model, root=model)
    elif _is_zip_file(model):
        with make_temporary_directory() as directory:
            with convert_exceptions(UnreadableModelError, f"cannot unpack {model}"):
                root = extract_package(model, directory)
            yield replace(_read_package_directory(model, root), extracted_directory=directory)
    else:
        yield Package(path=model, root=None, manifest=Manifest(models=[model], model_types=[]))


def _is_zip_file(path: Path) -> bool:
    with convert_exceptions(UnreadableModelError, f"cannot read {path}"):
        return is_zip(read_header(path))


def _wrap_model_source(model: bytes | ModelSource) -> Package:
    if isinstance(model, bytes):
        if is_zip(model):
            raise UsageError("a zipped package must be passed as a path; only a model file can be passed as bytes")
        model = ModelSource(Path(IN_MEMORY_MODEL_NAME).absolute(), IN_MEMORY_MODEL_NAME, content=model)
    manifest = Manifest(models=[model.path], model_types=[])
    return Package(path=Path(model.display_name), root=None, manifest=manifest, model_source=model)


def _read_package_directory(path: Path, root: Path) -> Package:
    """Return the package whose files are in `root`. `path` is what the user gave: the same directory, or a zip."""
    if not (root / MANIFEST).is_file():
        raise UnreadableModelError(
            f"{path} is not an nnpackage: it has no {MANIFEST}",
            "pass one of its model files, or run all models in the directory with `nnpkg_run test`",
        )
    manifest = read_manifest(root, str(path / MANIFEST))
    config = {}
    if manifest.config and manifest.config.is_file():  # onert ignores a missing config file
        config = read_config(manifest.config)
    return Package(path=path, root=root, manifest=manifest, config=config)


def get_thread_setting(package: Package) -> int | None:
    """Return the `NUM_THREADS` setting, or None if it is unset or not positive, which selects the default."""
    text = package.get_setting("NUM_THREADS")
    if not text:
        return None
    try:
        thread_count = int(text)
    except ValueError:
        error_type = UsageError if os.environ.get("NUM_THREADS") else ModelError
        raise error_type(f"NUM_THREADS must be an integer, not {text!r}") from None
    return thread_count if thread_count > 0 else None
