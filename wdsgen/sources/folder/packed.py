"""Telling a folder that was packed into a tar from a WebDataset shard."""

import lzma
import posixpath
import tarfile
import zlib
from itertools import groupby, islice, takewhile

from wdsgen.codecs.limits import LARGEST_RECORD
from wdsgen.format.tar import decompressed
from wdsgen.inputs.archives import TooLargeError, as_folder
from wdsgen.inputs.listing import Listing, is_litter
from wdsgen.inputs.roles import Role, Roles, role_by_name
from wdsgen.runtime.errors import DamagedError, MissingError
from wdsgen.sources.pictures.tree import Tree
from wdsgen.storage.blob import open_file, open_stream
from wdsgen.storage.location import Entry, Location

_PEEKED_MEMBERS = 32
_SHARD_SUFFIXES = (".cls", ".id", ".npy", ".pth", ".pt", ".gz", ".loss_mask.png")


def is_packed_folder(tar: Location) -> bool:
    """Whether the tar holds what only a folder's reading understands, such as class folders or a table.

    A shard is nearly always known from its first members, without a pass over all its headers.
    """
    try:
        with open_stream(tar) as stream, tarfile.open(fileobj=decompressed(stream), mode="r|") as archive:
            # No sample can hold a larger member, and a compressed one could take hours to pass.
            storable = takewhile(lambda member: member.size <= LARGEST_RECORD, archive)
            first = list(islice(storable, _PEEKED_MEMBERS))
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError):
        return False  # the reader of shards says where the damage is
    has_folder_entries = any(member.isdir() for member in first)
    files = [Entry(posixpath.normpath(member.name), 0, "") for member in first if member.isfile()]
    files = [file for file in files if not is_litter(file.name)]
    if _starts_as_a_shard(files, has_folder_entries):
        return False
    try:
        listing = Listing(as_folder(tar))
    except (DamagedError, MissingError):
        return False
    except TooLargeError:
        if _has_texts(Roles(files)):
            return False
        raise
    roles = listing.roles
    images = roles.having(Role.IMAGE, Role.VIDEO)
    tree = Tree([image.name for image in images])
    signs = (
        # In a shard, a.mask.png is a field of the sample a.
        any(not _is_field(one) for one in roles.having(Role.MASK, Role.CONTROL, Role.CACHE)),
        roles.having(Role.CONFIG) or (roles.having(Role.TABLE) and not roles.having(Role.ANNOTATION)),
        _pairs_across_letter_case(roles),
        len(tree.classes()) > 1 and not _has_texts(roles),
        len({tree.place(image.name)[0] for image in images}) > 1,
        has_folder_entries and roles.having(Role.IMAGE) and roles.having(Role.OTHER, Role.VIDEO),
        any(
            posixpath.dirname(texts[0].name) != posixpath.dirname(name)
            for name, texts in roles.captions.items()
        ),
    )
    # `tar cf` takes a folder's files in any order.
    return bool(images) and (any(signs) or (has_folder_entries and not _is_in_order(tar)))


def _pairs_across_letter_case(roles: Roles) -> bool:
    """Whether a caption is named like img_1.txt for IMG_1.JPG. In a shard, those would be two samples."""
    return any(
        not text.name.startswith(posixpath.splitext(name)[0])
        for name, texts in roles.captions.items()
        for text in texts
    )


def _has_texts(roles: Roles) -> bool:
    return bool(roles.captions or roles.having(Role.ANNOTATION))


def _starts_as_a_shard(files: list[Entry], has_folder_entries: bool) -> bool:
    if any(file.name.lower().endswith(_SHARD_SUFFIXES) for file in files):
        return True
    if has_folder_entries or any("/" in file.name for file in files):
        return False
    roles = Roles(files)
    if not roles.having(Role.IMAGE, Role.MASK):
        return not (roles.having(Role.VIDEO) and roles.having(Role.TABLE))
    if roles.having(Role.MASK, Role.CONTROL) or _pairs_across_letter_case(roles):
        return False
    return _has_texts(roles) and len(files) == _PEEKED_MEMBERS


def _is_field(file: Entry) -> bool:
    return posixpath.basename(file.name).count(".") > 1 and role_by_name(file.name) is Role.IMAGE


def _is_in_order(tar: Location) -> bool:
    """Whether files that share the start of their name are adjacent, as a shard's must be."""
    with open_file(tar) as file, tarfile.open(fileobj=file) as archive:
        paths = (posixpath.split(member.name) for member in archive if member.isfile())
        keys = [key for key, _ in groupby((folder, name.partition(".")[0]) for folder, name in paths)]
    named = [key for key in keys if key[1]]
    return len(named) == len(set(named))
