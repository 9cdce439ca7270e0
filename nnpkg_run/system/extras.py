"""The hint for an optional dependency that is not installed."""

import importlib.util
import shlex
import sys

_LIBRARY_BY_EXTRA = {"plot": "matplotlib", "pictures": "pillow", "openvino": "openvino"}


def format_install_hint(extra: str) -> str:
    """Return a hint whose command installs the library of `extra` into the running interpreter."""
    python = shlex.quote(sys.executable)
    installer = f"{python} -m pip install" if importlib.util.find_spec("pip") else f"uv pip install --python {python}"
    return f'install the extra ".[{extra}]", or only its library: {installer} {_LIBRARY_BY_EXTRA[extra]}'
