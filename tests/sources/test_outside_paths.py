"""A table that is found in a folder cannot take files from outside it. A table that is SRC can."""

import json

import pytest

from tests.sources.test_same_samples import table
from tests.sources.text_layouts import picture, write
from wdsgen import WdsgenError

SECRET = picture(9, "PNG")
TABLES = [
    "metadata.jsonl",
    "metadata.csv",
    "dataset.json",
    "data.parquet",
    "captions.csv",
    "images.txt",
    "coco.json",
]
USES = [(name, "image") for name in TABLES]
USES += [(name, "control") for name in TABLES[:5]]
USES += [(name, "mask_path") for name in TABLES[:5] if name != "data.parquet"]
PATHS = ["../private/secret.png", "..\\private\\secret.png", "{}/private/secret.png", ".link/secret.png"]


def described(name, column, path):
    if name == "images.txt":
        return {name: path, "prompts.txt": "a cat"}
    if name == "coco.json":
        images, annotations = [{"id": 1, "file_name": path}], [{"image_id": 1, "caption": "a cat"}]
        return {name: json.dumps({"images": images, "annotations": annotations})}
    return {name: table(name.rpartition(".")[2], [{"image": "a.jpg", "caption": "a cat", column: path}])}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("name", "column"), USES)
def test_only_a_table_that_is_src_may_leave_its_folder(tmp_path, reading, name, column, path):
    write(tmp_path, {"private/secret.png": SECRET, "src/a.jpg": picture()})
    (tmp_path / "src/.link").symlink_to(tmp_path / "private")
    files = described(name, column, path.format(tmp_path))
    options = {"images": {"control": "control"}} if column == "control" else {}
    with pytest.raises(WdsgenError, match=r"secret\.png' lies outside .* give it as SRC"):
        reading(files, **options)
    found = reading(files, name, **options)
    [sample] = found.samples.values()
    assert any(value == SECRET for value in sample.values())
    assert f"in {tmp_path / ('src/.link' if path.startswith('.link') else 'private')}." in found.notes
