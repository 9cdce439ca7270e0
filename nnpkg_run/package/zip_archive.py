"""Extract, create and update a zipped package."""

import copy
import os
import shutil
import stat
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..errors import FormatError, ModelError, UnreadableModelError
from ..model.source import is_contained_path
from ..system.directory_update import Changes
from ..system.host import check_size
from ..system.output_files import FileKind, write_atomically
from .detection import is_package
from .manifest import MANIFEST

_UTF8_NAME_FLAG = 0x800  # the general purpose flag that marks a member's name as UTF-8
_ZIPPED_PACKAGE = FileKind("a zipped nnpackage", is_package)


def extract_package(path: Path, directory: Path) -> Path:
    """Extract the zip at `path` into `directory`, and return the extracted directory that contains `metadata/`."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        for member in members:
            member.filename = _decode_member_name(member).replace("\\", "/")
            if not is_contained_path(member.filename):
                raise UnreadableModelError(f"{path}: the member {member.filename!r} points outside the package")
            check_size(member.file_size, f"{member.filename} in {path}", ModelError)
        check_size(sum(member.file_size for member in members), f"unpacking {path}", ModelError)
        roots = _find_package_roots(member.filename for member in members)
        if len(roots) != 1:
            raise UnreadableModelError(f"{path} is not one nnpackage: it holds {len(roots)} files named {MANIFEST}")
        # Symlinks are created last, so that no member is written through one.
        archive.extractall(directory, [member for member in members if not _is_symlink(member)])
        symlink_targets = {
            directory / member.filename: os.fsdecode(archive.read(member)) for member in members if _is_symlink(member)
        }
        _create_symlinks(directory, symlink_targets)
    return directory / roots[0]


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    # Without the flag, zipfile decodes a name as cp437. But macOS and Info-ZIP write UTF-8 without setting it.
    if not member.flag_bits & _UTF8_NAME_FLAG:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _find_package_roots(member_names: Iterable[str]) -> list[PurePosixPath]:
    """Return the directories of a zip that contain `metadata/MANIFEST`, ignoring the `__MACOSX` tree of macOS."""
    paths = map(PurePosixPath, member_names)
    return [path.parent.parent for path in paths if path.parts[-2:] == MANIFEST.parts and "__MACOSX" not in path.parts]


def _get_unix_mode(member: zipfile.ZipInfo) -> int:
    """Return the member's file type and permission bits, or 0 if the zip does not record them."""
    return member.external_attr >> 16


def _is_symlink(member: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(_get_unix_mode(member))


def _create_symlinks(directory: Path, targets: dict[Path, str]) -> None:
    """Create the symlinks in `targets`. One that resolves to outside `directory` is replaced by a broken symlink."""

    def is_in_directory(path: Path) -> bool:
        return path.resolve().is_relative_to(directory.resolve())

    for link, target in targets.items():
        if not is_in_directory(link.parent) or "\0" in target:
            raise FormatError(f"the link {link.name!r} points outside the package")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    # A symlink may resolve through others, so this check needs all of them to exist.
    for link in targets:
        if not is_in_directory(link):
            link.unlink()
            link.symlink_to("outside the zip")


def write_zip(path: Path, root: Path) -> None:
    """Write the directory `root` to a new zip at `path`, uncompressed: weights deflate slowly and barely shrink."""
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for file in [root, *sorted(root.rglob("*"))]:
            archive.write(file, file.relative_to(root.parent))


def update_zip(path: Path, changes: Changes) -> None:
    """Atomically apply `changes`, which maps a member's path to its new file, or to None to delete the member.

    Every other member of the zip at `path` keeps its name, content, mode, type and time.
    """
    pending_changes = dict(changes)
    with (
        write_atomically(path, _ZIPPED_PACKAGE) as temporary_path,
        zipfile.ZipFile(path) as old_archive,
        zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as new_archive,
        warnings.catch_warnings(action="ignore"),  # zipfile warns when it copies a duplicate member name
    ):
        new_archive.comment = old_archive.comment
        for old_member in old_archive.infolist():
            name = _decode_member_name(old_member)
            member_path = Path(name.replace("\\", "/"))
            if member_path not in changes:
                new_member = copy.copy(old_member)
                new_member.filename = name
                with old_archive.open(old_member) as source, new_archive.open(new_member, "w") as destination:
                    shutil.copyfileobj(source, destination)
            elif new_file := pending_changes.pop(member_path, None):
                new_archive.write(new_file, member_path, old_member.compress_type)
                if _is_regular_file_with_mode(old_member):
                    new_archive.filelist[-1].external_attr = old_member.external_attr
        for member_path, new_file in pending_changes.items():
            if new_file:
                new_archive.write(new_file, member_path)


def _is_regular_file_with_mode(member: zipfile.ZipInfo) -> bool:
    mode = _get_unix_mode(member)
    return mode != 0 and stat.S_IFMT(mode) in (0, stat.S_IFREG)  # some writers store permissions without a file type
