import csv

from PIL import Image

from tools.tour.pictures import draw_pictures
from tools.tour.run import tour


def test_the_demo_learns_and_can_be_run_again(tmp_path, capsys):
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
