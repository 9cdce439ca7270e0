"""Read and write a package's `metadata/MANIFEST`, and read the config file that it names.

A package with several models may connect them. "pkg-inputs" and "pkg-outputs" then list the package's own inputs and
outputs, and "model-connect" lists the edges from one model's output to other models' inputs. Each of these *ports* is
written as "model:subgraph:io", with three indices.
"""

import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ..errors import FormatError, UnreadableModelError, convert_exceptions
from ..model.source import is_contained_path

MANIFEST = Path("metadata/MANIFEST")
GOLDENS_DIRECTORY = Path("metadata/tc")  # the directory of the goldens
_CONNECTION_KEYS = ("pkg-inputs", "pkg-outputs", "model-connect")

# The index of a model in the package, and the index of one of that model's inputs or outputs.
type Port = tuple[int, int]


@dataclass(frozen=True)
class Manifest:
    models: list[Path]
    model_types: list[str]  # the declared format of each model; it may be shorter than `models`
    config: Path | None = None
    # `inputs` and `outputs` are None if the models are not connected. Only the first model runs in that case.
    inputs: list[Port] | None = None
    outputs: list[Port] | None = None
    edges: tuple[tuple[Port, Port], ...] = ()  # (output port, input port)


def format_port(port: Port) -> str:
    model_index, io_index = port
    return f"{model_index}:0:{io_index}"


def read_manifest(root: Path, display_name: str) -> Manifest:
    """Return the MANIFEST of the package in the directory `root`. Error messages call the file `display_name`."""
    with convert_exceptions(UnreadableModelError, f"cannot read {display_name}"):
        # onert treats names and comments as bytes, so they need not be valid UTF-8.
        text = (root / MANIFEST).read_text("utf-8-sig", "surrogateescape")
    with convert_exceptions(UnreadableModelError, f"{display_name} is not valid JSON"):
        document = _parse_json(text)
    with convert_exceptions(UnreadableModelError, display_name):
        return _parse_manifest(document, root)


def write_manifest(root: Path, models: dict[str, str], config: str | None, connections: Mapping[str, Any]) -> None:
    """Write the MANIFEST of the package in `root`.

    `models` maps each model's file name to its format. `connections` has the entries "pkg-inputs", "pkg-outputs" and
    "model-connect", or is empty.
    """
    document = {
        "major-version": "1",
        "minor-version": "3" if connections else "2",  # version 1.3 introduced connected models
        "patch-version": "0",
        "configs": [config] if config else [],
        "models": list(models),
        "model-types": list(models.values()),
        **connections,
    }
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    (root / MANIFEST).write_text(text, "utf-8", "surrogateescape")


def _parse_json(text: str) -> Any:
    """Parse JSON as onert does: it accepts comments, trailing commas, and any text after the document."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        import json5  # slow to import, and rarely needed

        document, error, _ = json5.parse(text, strict=False, consume_trailing=False)
        if error:
            raise FormatError(error.replace("<string>:", "line ")) from None
        return document


def _parse_manifest(document: Any, root: Path) -> Manifest:
    if not isinstance(document, dict) or not _get_strings(document, "models"):
        raise FormatError('it lists no "models"')
    models = [_resolve_path(root, name) for name in _get_strings(document, "models")]
    model_types = _get_strings(document, "model-types")
    config_names = _get_strings(document, "configs")
    config = _resolve_path(root, config_names[0], "metadata") if config_names and config_names[0] else None
    model_count = len(models)
    if model_count == 1 or not any(document.get(key) for key in _CONNECTION_KEYS):
        return Manifest(models=models, model_types=model_types, config=config)

    connections = document.get("model-connect") or []
    if not isinstance(connections, list) or not all(map(_is_connection, connections)):
        raise FormatError('"model-connect" must be a list of {"from": ..., "to": [...]}')
    outputs = _parse_ports(document, "pkg-outputs", model_count)
    if not outputs:
        raise FormatError('it connects models but lists no "pkg-outputs"')
    edges = [
        (_parse_port(connection["from"], model_count), target)
        for connection in connections
        for target in _parse_ports(connection, "to", model_count)
    ]
    return Manifest(
        models=models,
        model_types=model_types,
        config=config,
        inputs=_parse_ports(document, "pkg-inputs", model_count),
        outputs=outputs,
        edges=tuple(dict.fromkeys(edges)),  # without duplicates
    )


def _is_connection(value: Any) -> bool:
    return isinstance(value, dict) and "from" in value and "to" in value


def _get_strings(json_object: dict[str, Any], key: str) -> list[str]:
    """Return the list of strings under `key`. As in onert, null is an empty list or an empty string."""
    values = json_object.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, str | None) for value in values):
        raise FormatError(f'"{key}" must be a list of strings')
    return [value or "" for value in values]


def _resolve_path(root: Path, name: str, directory: str = "") -> Path:
    """Return the path of `name`, which is relative to `directory` of the package in `root`."""
    relative_path = posixpath.normpath(posixpath.join(directory, name.replace("\\", "/")))
    if PureWindowsPath(name).anchor or not is_contained_path(relative_path) or "\0" in name:
        raise FormatError(f"{name!r} points outside the package")
    return root / relative_path


def _parse_ports(json_object: dict[str, Any], key: str, model_count: int) -> list[Port]:
    return [_parse_port(text, model_count) for text in _get_strings(json_object, key)]


def _parse_port(text: Any, model_count: int) -> Port:
    match = re.fullmatch(r"\s*(\d+):(\d+):(\d+)\s*", str(text))
    if not match:
        raise FormatError(f"{text!r} is not model:subgraph:io")
    model_index, subgraph_index, io_index = map(int, match.groups())
    if model_index >= model_count or subgraph_index != 0:
        raise FormatError(f"{text!r} must name subgraph 0 of one of the {model_count} models")
    return model_index, io_index


def read_config(path: Path) -> dict[str, str]:
    """Return the `KEY=value` lines of a config file. `#` starts a comment, and the last value of a key is used."""
    with convert_exceptions(UnreadableModelError, f"cannot read the config file {path.name}"):
        lines = path.read_text("utf-8-sig", "surrogateescape").splitlines()
    settings = {}
    for line in lines:
        assignment, _, _ = line.partition("#")
        key, separator, value = assignment.partition("=")
        if separator:
            settings[key.strip()] = value.strip()
    return settings
