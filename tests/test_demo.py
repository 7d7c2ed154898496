import csv
import sys

import pytest
from PIL import Image

from tools.tour.pictures import draw_pictures
from tools.tour.run import tour


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")  # so few pictures fill no batch
def test_the_demo_learns_without_any_extra_and_can_be_run_again(tmp_path, capsys, monkeypatch):
    for extra in ("diffusers", "transformers", "accelerate", "ray", "s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, extra, None)
    (tmp_path / "shapes").mkdir()
    (tmp_path / "shapes" / "left by an earlier run").touch()
    losses = tour(tmp_path, pictures=24, epochs=4)
    assert losses[-1] < 0.9 * losses[0]
    assert "is sound: 24 samples" in capsys.readouterr().out
    with Image.open(tmp_path / "preview.png") as sheet:
        assert len(sheet.getcolors(1 << 24)) > 1000


def test_the_demos_captions_name_the_true_background(tmp_path):
    hues = {"navy": 224, "purple": 262, "teal": 180, "maroon": 339}
    draw_pictures(tmp_path / "pictures", 12)
    with open(tmp_path / "pictures" / "captions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 12
    for row in rows:
        with Image.open(tmp_path / "pictures" / row["image_path"]) as image:
            hue = image.convert("HSV").getpixel((0, 0))[0] * 360 / 255
        assert abs(hue - hues[row["caption"].split()[-1]]) < 10
