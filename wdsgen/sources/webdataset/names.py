"""Files in a tar that are named as in a folder, where WebDataset's rule for names would misread them.

That rule ends a sample's name at the first dot. So "shot 10.11.jpg" and "shot 10.12.jpg" would be one sample
with two odd fields, and a.jpg.txt a text field named "jpg".
"""

from collections import Counter
from collections.abc import Sequence

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.optional import targets
from wdsgen.codecs.video.signatures import stored_suffix
from wdsgen.format.tar import TarRecord
from wdsgen.inputs.sidecars import is_blank
from wdsgen.inputs.text import ReadOptions
from wdsgen.inputs.vocabulary import CAPTION_SUFFIXES, IMAGE_SUFFIXES, MEDIA_SUFFIXES, OTHER_VIDEO_SUFFIXES

_FIELDS = ("", "image", "video", "loss_mask")


def field_stems(records: Sequence[TarRecord]) -> frozenset[str]:
    """The words before an image's suffix that name a field, as "source" does in a.source.jpg.

    A word counts if most samples have it.
    """
    met = Counter(stem for record in records for stem in _possible_fields(record))
    return frozenset(stem for stem, count in met.items() if count > max(len(records) / 2, 1))


def regrouped(record: TarRecord, fields: frozenset[str]) -> list[TarRecord]:
    """The samples that a folder of the record's files would give. Usually that is the record itself."""
    stems = sorted(_name_stems(record, fields), key=len, reverse=True)
    groups: dict[str, dict[str, bytes]] = {}
    for member, data in record.members.items():
        stem = next((stem for stem in stems if member.startswith(f"{stem}.")), "")
        groups.setdefault(stem, {})[member.removeprefix(f"{stem}.")] = data
    samples = [
        TarRecord(f"{record.key}.{stem}" if stem else record.key, record.offset, _with_field_names(members))
        for stem, members in groups.items()
    ]
    samples[0].ignored = record.ignored
    for sample in samples:
        sample.fault = record.fault
    return samples


def misread_member(record: TarRecord, fields: frozenset[str]) -> str | None:
    """A member that WebDataset's rule would put in the wrong sample or field, if the record has one."""
    stems = tuple(f"{stem}." for stem in _name_stems(record, fields))
    whole_names = [f"{member}.txt" for member in record.members if _is_plain_file(member)]
    if "txt" in record.members:
        whole_names = []
    return next((name for name in record.members if name.startswith(stems) or name in whole_names), None)


def _possible_fields(record: TarRecord) -> set[str]:
    """The record's image stems that may name a field.

    Beside a plain member such as a.txt, any may. Otherwise only words may, and not that of a lone image
    with its caption, as in 0.src.jpg and 0.src.txt.
    """
    stems = _image_stems(record)
    if _has_plain_member(record):
        return stems
    is_lone_pair = len(stems) == 1 and _has_caption(record, *stems)
    return set() if is_lone_pair else {stem for stem in stems if stem[0].isalpha()}


def _has_caption(record: TarRecord, stem: str) -> bool:
    return any(stem + suffix in record.members for suffix in CAPTION_SUFFIXES)


def _image_stems(record: TarRecord) -> set[str]:
    files = [member for member in record.members if member.endswith(MEDIA_SUFFIXES)]
    if _has_plain_member(record):  # then a.times.ts is a field of some other kind
        files = [member for member in files if not member.endswith(OTHER_VIDEO_SUFFIXES)]
    return {member.rpartition(".")[0] for member in files}.difference(_FIELDS)


def _has_plain_member(record: TarRecord) -> bool:
    return any(
        member.removesuffix(".gz").rpartition(".")[0] in (*_FIELDS, "caption") for member in record.members
    )


def _name_stems(record: TarRecord, fields: frozenset[str]) -> list[str]:
    """What follows the first dot in the names of images that are separate samples."""
    stems = [
        stem
        for stem in _image_stems(record) - fields
        if not _has_plain_member(record) or _has_caption(record, stem)
    ]
    # In a.1.depth.png beside a.1.jpg, depth is a field of a.1.
    return [stem for stem in stems if not (stem.rpartition(".")[0] in stems and stem[-1].isalpha())]


def _is_plain_file(member: str) -> bool:
    return f".{member}" in MEDIA_SUFFIXES


def _with_field_names(members: dict[str, bytes]) -> dict[str, bytes]:
    """Renames a caption such as jpg.txt to txt, an image such as bmp to jpg, and an avi video to mkv."""
    keys = {parse_field_name(name)[0] for name in members}
    files = [name for name in members if _is_plain_file(name)]
    images = [name for name in files if f".{name}" in IMAGE_SUFFIXES]
    texts = [*(name + suffix for name in files for suffix in CAPTION_SUFFIXES), "caption"]
    captions = [name for name in ("txt", "caption.txt", *texts) if name in members]
    if len(captions) > 1:  # an empty a.txt must not hide a.caption
        blank = [name for name in captions if is_blank(members[name], ReadOptions())]
        dropped = blank[1:] if blank == captions else blank
        members = {name: data for name, data in members.items() if name not in dropped}
    renamed = {}
    if len(images) == 1 and "image" not in keys:
        renamed[images[0]] = "jpg"
    videos = [name for name in members if f".{name.removeprefix('video.')}" in OTHER_VIDEO_SUFFIXES]
    is_only_target = len(videos) == 1 and not images and not targets(keys) and "latents" not in keys
    if is_only_target and (suffix := stored_suffix(members[videos[0]])):
        renamed[videos[0]] = suffix
    if not {"txt", "caption.txt"} & members.keys():
        renamed |= dict.fromkeys([name for name in texts if name in members][:1], "txt")
    return {renamed.get(name, name): data for name, data in members.items()}
