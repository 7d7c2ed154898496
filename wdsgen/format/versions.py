"""Finding a set's versions. Nothing here lists a folder, so it works on a web server too."""

from contextlib import suppress

from wdsgen.format.manifest import Manifest, decode_manifest
from wdsgen.format.paths import DATA, HEAD, WORK, version_name
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import (
    DamagedError,
    DeniedError,
    MissingError,
    NoRepositoryError,
    StorageError,
    WdsgenError,
)
from wdsgen.storage.location import Location


def read_head(root: Location) -> Manifest:
    """The newest version that was published in full, or version 0."""
    try:
        return decode_manifest((root / HEAD).read(), root / HEAD)
    except MissingError:
        return Manifest()


def read_version(root: Location, version: int) -> Manifest:
    """The manifest of a version that was committed, even if its files are gone."""
    location = root / version_name(version)
    return decode_manifest(location.read(), location)


def newest_since(root: Location, known: Manifest) -> Manifest:
    """The newest version, given any earlier one. Manifests are never deleted, so the numbers have no gaps."""
    with suppress(MissingError, DeniedError):
        while True:
            known = read_version(root, known.version + 1)
    return known


def find_manifest(root: Location) -> Manifest:
    """The newest version, or version 0 where there is no set."""
    return newest_since(root, read_head(root))


def read_manifest(root: Location, version: int | None = None, newest: Manifest | None = None) -> Manifest:
    """A version that can be read. By default, the newest, which the caller may have read a moment ago."""
    if newest is None or (version is not None and check_int("version", version) > newest.version):
        newest = find_manifest(root)
    if not newest.version:
        raise _no_set(root)
    if version is None or check_int("version", version) == newest.version:
        return newest
    if not newest.oldest <= version < newest.version:
        raise _no_version(root, newest, version)
    return read_version(root, version)


def require_kept(root: Location, manifest: Manifest) -> None:
    """For a read that has failed: raise if the cause is that its version has been deleted since."""
    with suppress(StorageError, DamagedError):
        if (newest := newest_since(root, manifest)).oldest > manifest.version:
            raise _no_version(root, newest, manifest.version) from None


def is_begun(root: Location) -> bool:
    """Whether a writer has left anything here, finished or not."""
    return bool((root / HEAD).entry() or (root / WORK).children() or (root / DATA).children())


def _no_version(root: Location, newest: Manifest, version: int) -> WdsgenError:
    kept = f"versions {newest.oldest} to" if newest.oldest < newest.version else "only version"
    fate = "was deleted by --overwrite or `compact --prune`" if version < newest.oldest else "does not exist"
    return WdsgenError(
        f"Version {version} of {root} {fate}. The set has {kept} {newest.version}: see `wdsgen history`."
    )


def _no_set(root: Location) -> WdsgenError:
    if root.repository:
        with suppress(MissingError):
            try:
                (root / HEAD).read()
            except NoRepositoryError as error:
                return error
    if is_begun(root):
        return WdsgenError(
            f"{root} is unfinished: it has no manifest yet. Run its conversion again to finish it."
        )
    return MissingError(
        f"{root} is not a wdsgen set, or is an unfinished one: it has no {HEAD}. "
        "Make a set with `wdsgen convert`, or index existing tars with `wdsgen index`."
    )
