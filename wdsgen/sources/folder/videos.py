"""Whether a folder's videos are samples."""

import posixpath
from collections.abc import Sequence

from wdsgen.codecs.video import container
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import NEEDS_PYAV, is_video_name
from wdsgen.inputs.roles import Role
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import Source
from wdsgen.sources.pictures.listed import Listed
from wdsgen.sources.summary import examples
from wdsgen.storage.location import Entry


def why_no_videos(listing: Listing, suffixes: Sequence[str]) -> str:
    """Why the videos are left out, for the user, or "" if they are taken. `suffixes` are --extensions."""
    roles = listing.roles
    videos, images = roles.having(Role.VIDEO), roles.having(Role.IMAGE)
    is_asked_for = any(map(is_video_name, suffixes))
    if not videos:
        return ""
    if suffixes and not is_asked_for:
        return "--extensions does not name their suffix."
    if not container.has_av():
        if is_asked_for or not images:
            raise WdsgenError(f"{listing.root} has videos, such as {videos[0].name}. {NEEDS_PYAV}")
        return NEEDS_PYAV
    if is_asked_for or len(videos) > len(images):
        return ""
    # A few videos that are not kept as the pictures are must not turn a set of pictures into a mixed one.
    every_suffix = sorted({file.name.rpartition(".")[2].lower() for file in (*images, *videos)})
    cure = f"To take them too, pass --extensions {','.join(every_suffix)}."
    if roles.captions:
        is_captioned = any(video.name in roles.captions for video in videos)
        return "" if is_captioned else f"The pictures have captions, and they have none. {cure}"
    folders = {posixpath.dirname(image.name) for image in images}
    is_among = len(folders) == 1 or any(posixpath.dirname(video.name) in folders for video in videos)
    return "" if is_among else f"They lie outside the pictures' folders. {cure}"


def without_unreadable_videos(source: Source, listed: list[Listed]) -> list[Listed]:
    """A table's rows, less those that list a video if PyAV is missing."""
    videos = {one.row.origin for one in listed if is_video_name(one.row.path.strip())}
    if not videos or container.has_av():
        return listed
    if len(videos) == len(listed):
        raise WdsgenError(f"{source.root / listed[0].table.name} lists videos. {NEEDS_PYAV}")
    source.note(f"{counted(len(videos), 'row')} with a video left out. {NEEDS_PYAV}", is_warning=True)
    return [one for one in listed if one.row.origin not in videos]


def note_files_taken(source: Source, files: Sequence[Entry], videos: Sequence[Entry]) -> None:
    """Say how many images and videos are samples. `files` includes `videos`."""
    numbers = {"image file": len(files) - len(videos), "video": len(videos)}
    source.note(f"The samples are {' and '.join(counted(n, what) for what, n in numbers.items() if n)}.")
    stems = {posixpath.splitext(video.name)[0] for video in videos}
    names = (file.name for file in files if stems and not is_video_name(file.name))
    if twins := [name for name in names if posixpath.splitext(name)[0] in stems]:
        source.note(
            f"These are separate samples, beside a video of the same name: {examples(twins)}. "
            "To take only one kind, pass --extensions with its suffixes, such as mp4.",
            is_warning=True,
        )
