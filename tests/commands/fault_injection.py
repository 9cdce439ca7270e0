"""Running a command once for each of its file system operations, with a fault injected at that operation.

`python -m tests.commands.fault_injection SCENARIO SEED` prints the violations as JSON. It is a process of its own, so
that it can import the engines once and then fork for each run.
"""

import errno
import importlib
import json
import mmap
import os
import pkgutil
import random
import re
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

import nnpkg_run
from nnpkg_run.cli.console import run_console
from nnpkg_run.system import replacement
from testdata.builders import save_onnx_model, write_onert_hdf5, write_package_manifest

# Audit events that change the file system. No write error is injected into a removal, which could only leave the file.
WRITE_EVENTS = {"os.rename", "os.link", "os.symlink", "os.mkdir", "shutil.copyfile", "shutil.copymode", "ctypes.dlsym"}
REMOVAL_EVENTS = {"os.remove", "os.rmdir"}
FAULTS = ("write error", "SIGINT", "SIGTERM", "worker crash")


class Scenario(NamedTuple):
    command: str
    groups: list[str]  # each lists the paths that must change together; `a.zip:NAME` is a member of a zip


PACKAGE_FILES = "{0}/metadata/MANIFEST {0}/new.onnx {0}/old.onnx {0}/w0 {0}/w1"
GOLDEN_FILES = "{0}/metadata/tc/input.h5 {0}/metadata/tc/expected.h5"
SCENARIOS = {
    "dump": Scenario("new/new.onnx -d out.h5 --dump-layers in.npz --json r.json", ["out.h5 in.npz", "r.json"]),
    "dump through a link": Scenario("new/new.onnx -d link.h5", ["out.h5"]),
    "raw dump": Scenario("new/new.onnx --dump:raw raw --dump:text text", ["raw.0 raw.1 text.0 text.1"]),
    "diff": Scenario("diff new/new.onnx new/new.onnx --dump-input out.h5 --samples 2", ["out.h5"]),
    "inspect": Scenario("inspect pkg --json r.json", ["r.json"]),
    "new package": Scenario("pack new/new.onnx -o a/b", ["a/b/metadata/MANIFEST a/b/new.onnx a/b/w0 a/b/w1"]),
    "replace a package": Scenario("pack new/new.onnx -o pkg --force", [PACKAGE_FILES.format("pkg")]),
    "replace a zip": Scenario("pack new/new.onnx -o pkg.zip --force", [PACKAGE_FILES.format("pkg.zip:pkg")]),
    "goldens in place": Scenario("pack pkg -o pkg --golden --force --samples 1", [GOLDEN_FILES.format("pkg")]),
    "update": Scenario("test pkg --update --junit r.xml", ["pkg/metadata/tc/expected.h5", "r.xml"]),
    "update a zip": Scenario("test pkg.zip --update", ["pkg.zip:pkg/metadata/tc/expected.h5"]),
    "reduce": Scenario(
        "reduce log.onnx --range -2:-1 -o part", ["part/metadata/MANIFEST part/model.onnx part/metadata/tc/input.h5"]
    ),
}


def build_two_output_model(path, offset):
    """Save y0 = x + w0 and y1 = x + w1, with each weight in a file of its own."""
    tensor = (np.float32, [4])
    nodes = [("Add", f"x,w{index}", f"y{index}") for index in range(2)]
    weights = {f"w{index}": np.full(4, offset + index, np.float32) for index in range(2)}
    save_options = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return save_onnx_model(path, {"x": tensor}, {"y0": tensor, "y1": tensor}, nodes, weights, **save_options)


def add_unrelated_files(directory, rng):
    for index in range(rng.randint(1, 3)):
        path = directory / rng.choice(["", "docs"]) / f"notes{index}.md"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(rng.randbytes(8))
        path.chmod(rng.choice([0o600, 0o644, 0o755, 0o444]))
        path.with_suffix(".link").symlink_to(path.name)
    (directory / "private").mkdir(mode=0o700)


def write_zip_with_links(path, directory):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(directory.rglob("*")):
            name = file.relative_to(directory.parent).as_posix()
            if file.is_symlink():
                member = zipfile.ZipInfo(name)
                member.external_attr = file.lstat().st_mode << 16
                archive.writestr(member, str(file.readlink()))
            else:
                archive.write(file, name)


def build_template_directory(root, rng):
    """Create the files that the scenarios read and replace, among unrelated files that they must not change."""
    build_two_output_model(root / "new/new.onnx", 10)
    build_two_output_model(root / "pkg/old.onnx", 0)
    write_package_manifest(root / "pkg", ["old.onnx"])
    (root / "pkg/metadata/tc").mkdir()
    write_onert_hdf5(root / "pkg/metadata/tc/input.h5", np.float32([1, 2, 3, 4]))
    write_onert_hdf5(root / "pkg/metadata/tc/expected.h5", *np.zeros((2, 4), np.float32)).chmod(0o640)
    save_onnx_model(root / "log.onnx", {"x": ("f4", [4])}, {"y": ("f4", [4])}, [("Log", "x", "y")])
    write_onert_hdf5(root / "out.h5", [1]).chmod(0o600)
    (root / "link.h5").symlink_to("out.h5")
    np.savez(root / "in.npz", x=[1])
    for name in ("raw.0", "raw.1", "text.0"):
        (root / name).write_text("older")
    for directory in (root, root / "pkg", root / "pkg/metadata", root / "pkg/metadata/tc"):
        add_unrelated_files(directory, rng)
    write_zip_with_links(root / "pkg.zip", root / "pkg")
    (root / "tmp").mkdir()


def take_snapshot(root):
    """Return the mode and the content of everything below `root`, and of the members of its zips."""
    snapshot = {}
    for path in root.rglob("*"):
        name = path.relative_to(root).as_posix()
        content = None
        if path.is_symlink():
            content = path.readlink()
        elif path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                for member in archive.infolist():
                    snapshot[f"{name}:{member.filename}"] = (member.external_attr, archive.read(member))
        elif path.suffix in (".json", ".xml"):  # a report holds times, or the injected error
            parse_report = json.loads if path.suffix == ".json" else ElementTree.fromstring
            parse_report(path.read_text())
            content = "a well-formed report"
        elif path.is_file():
            content = path.read_bytes()
        snapshot[name] = (path.lstat().st_mode, content)
    return snapshot


def install_fault(counter, fault_index, fault):
    """Count the file system operations of this process and its workers, and inject `fault` at one of them."""
    supervisor_pid = os.getpid()

    def count_operation(event, arguments):
        is_write = event in WRITE_EVENTS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if not is_write and event not in REMOVAL_EVENTS:
            return
        counter[0] += 1
        if counter[0] != fault_index:
            return
        if fault == "write error" and is_write:
            raise OSError(errno.ENOSPC, "injected")
        if fault == "worker crash" and os.getpid() != supervisor_pid:
            os.kill(os.getpid(), signal.SIGKILL)
        os.killpg(0, signal.SIGTERM if fault == "SIGTERM" else signal.SIGINT)
        if os.getpid() != supervisor_pid:
            time.sleep(30)  # wait, so that the supervisor kills this worker at exactly this operation

    sys.addaudithook(count_operation)


def run_command(template, command, fault_index=0, fault=None):
    """Run `command` in a copy of `template`. Return the exit code, the snapshot and the number of operations."""
    root = template.with_name("work")
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(template, root, symlinks=True)
    counter = memoryview(mmap.mmap(-1, 4)).cast("i")  # shared with the forked processes
    pid = os.fork()
    if pid == 0:
        os.setsid()
        os.chdir(root)
        os.environ["TMPDIR"] = str(root / "tmp")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, 1)
        os.dup2(null_descriptor, 2)
        sys.argv[1:] = command.split()
        sys.modules["tempfile"].tempdir = str(root / "tmp")
        install_fault(counter, fault_index, fault)
        run_console()
    _, wait_status = os.waitpid(pid, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    return exit_code, take_snapshot(root), counter[0]


def list_changes(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def expand_group(group, existing_names):
    """Return the set of paths in `group`, with the parent directories that the command must create for them."""
    names = set(group.split())
    parents = {str(parent) for name in names if ":" not in name for parent in Path(name).parents[:-1]}
    return names | (parents - existing_names)


def find_violations(scenario, seed):
    """Yield a description of each run that changes an unrelated path, or only part of a group, or exits wrongly."""
    rng = random.Random(f"{scenario.command} {seed}")
    if rng.random() < 0.5:  # as on a file system without RENAME_EXCHANGE
        replacement._exchange_paths = lambda first, second: False
    template = Path("template").absolute()
    build_template_directory(template, rng)
    before = take_snapshot(template)
    groups = [expand_group(group, before.keys()) for group in scenario.groups]
    expected_changes = set().union(*groups)

    exit_code, after_success, operation_count = run_command(template, scenario.command)
    changes = list_changes(before, after_success)
    if exit_code or changes != expected_changes:
        yield f"without a fault: exit {exit_code}, changed {sorted(changes)}"
    for name in before.keys() & after_success.keys():
        old_mode, _ = before[name]
        new_mode, _ = after_success[name]
        if old_mode != new_mode:
            yield f"{name} lost its mode"

    faults = list(FAULTS)
    if "--dump-input" in scenario.command:
        faults.remove("worker crash")  # after a crash, --dump-input is written on purpose, with different content
    for index in range(1, operation_count + 1):
        fault = rng.choice(faults)
        exit_code, after_fault, _ = run_command(template, scenario.command, index, fault)
        changes = list_changes(before, after_fault)
        incomplete_paths = list_changes(after_success, after_fault)
        partial_groups = [sorted(group) for group in groups if group & changes and group & incomplete_paths]
        is_exit_code_wrong = exit_code == nnpkg_run.InternalError.exit_code or (exit_code == 0 and incomplete_paths)
        if partial_groups or changes - expected_changes or is_exit_code_wrong:
            yield f"{fault} at operation {index}: exit {exit_code}, changed {sorted(changes)}, partial {partial_groups}"


if __name__ == "__main__":
    for module in pkgutil.walk_packages(nnpkg_run.__path__, "nnpkg_run."):
        if not re.search("openvino|plot|figures", module.name):
            importlib.import_module(module.name)
    violations = find_violations(SCENARIOS[sys.argv[1]], seed=int(sys.argv[2]))
    print(json.dumps(list(violations)))
