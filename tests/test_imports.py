"""Check that no modules import each other, directly or through other modules.

Every import statement counts, including those in functions and under `if TYPE_CHECKING`.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
CHECKED_PACKAGE = "nnpkg_run"


def find_modules(root, package):
    """Return the path of each module in `package` and its subpackages, by absolute module name."""
    modules = {}
    for path in sorted(root.joinpath(*package.split(".")).rglob("*.py")):
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = path
    return modules


def find_imports(module_name, modules):
    """Return the names in `modules` that the module `module_name` imports.

    Importing a module also runs the `__init__.py` of its parent packages, which does not count as importing them.
    """
    path = modules[module_name]
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    imported_names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            imported_names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                imported_names.add(submodule if submodule in modules else source)
    return imported_names & modules.keys()


def find_import_cycle(modules):
    """Return a list of module names in which each imports the next and the last equals the first, or None."""
    imports = {name: sorted(find_imports(name, modules)) for name in modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return None


def test_package_has_no_import_cycle():
    modules = find_modules(REPOSITORY_ROOT, CHECKED_PACKAGE)
    assert len(modules) > 1
    cycle = find_import_cycle(modules)
    assert cycle is None, f"import cycle: {' -> '.join(cycle)}"


def write_example_package(sources):
    for relative_path, source in sources.items():
        path = Path("example", relative_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return find_modules(Path(), "example")


@pytest.mark.parametrize(
    "source",
    [
        "import example.a",
        "from example import a",
        "from example.a import name",
        "from .. import a",
        "from ..a import name",
        "def load_name():\n    from ..a import name",
        "if TYPE_CHECKING:\n    from ..a import name",
    ],
)
def test_cycle_is_detected_for_every_form_of_import(source):
    modules = write_example_package(
        {"a.py": "from .inner import name", "inner/__init__.py": "from .b import name", "inner/b.py": source}
    )
    assert find_import_cycle(modules) == ["example.a", "example.inner", "example.inner.b", "example.a"]


def test_importing_a_sibling_through_the_package_is_not_a_cycle():
    modules = write_example_package({"__init__.py": "from . import a", "a.py": "from . import b", "b.py": "import os"})
    assert find_import_cycle(modules) is None
