"""What is shown of one sample, against Pillow, PyAV, a Loader and the models themselves."""

import io
import tarfile

import av
import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.browser.served import record
from tests.encoding.pipelines import build
from tests.example_sets import build_sets_of_pairs_and_clips
from tests.pictures import encoded, psnr, scene
from tests.sets import stacked, write
from tests.videos import all_frames, numbered_video, numbers_in, sweep, time_in_sweep, with_sound

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def test_the_crop_is_the_one_that_a_loader_delivers(photos, serve):
    client, sizes = serve(photos), [(64, 64), (96, 48)]
    loader = wdsgen.Loader(
        photos, wdsgen.bucket_batch(1, aspect=wdsgen.aspect_buckets(sizes)), wdsgen.decode(), threads=0
    )
    for batch in list(loader)[:8]:
        sample = client.sample(batch["__key__"][0], buckets="64x64,96x48")
        delivered = Image.fromarray(batch["image"][0].permute(1, 2, 0).numpy())
        whole, crop = client.picture(sample), sample["crop"]
        assert (list(whole.size), tuple(crop["to"])) == (crop["of"], delivered.size)
        assert psnr(whole.crop(crop["box"]).resize(delivered.size), delivered) > 30
        assert psnr(client.picture(sample, buckets="64x64,96x48").resize(delivered.size), delivered) > 30


def test_every_field_is_listed_and_those_that_can_be_drawn_are(tmp_path, serve):
    samples = [
        {
            "__key__": "a",
            "png": scene(16, 8),
            "loss_mask.png": Image.new("L", (16, 8), 77),
            "style@reference.png": scene(5, 9),
        }
    ]
    samples[0] |= {
        "latents.npy": torch.ones(3, 2, 4).bfloat16(),
        "size.npy": np.array([4, 2]),
        "blob.bin": b"abc",
    }
    samples[0] |= {"json": {"id": 2**63 + 1, "odd": float("nan"), "text": "\ud800"}}
    client = serve(write(tmp_path / "set", samples))
    sample = client.sample("a")
    fields = {one["name"]: one["value"] for one in sample["fields"]}
    assert (fields["latents"], fields["size"]) == ("bfloat16 [3, 2, 4]", "int64 [2] = [4, 2]")
    assert str(2**63 + 1) in fields["meta"] and "3 B" in fields["blob.bin"]
    sizes = {view["field"]: client.picture(sample, field=view["field"]).size for view in sample["views"]}
    assert sizes == {"latents": (4, 2), "image": (16, 8), "style": (5, 9), "loss_mask": (16, 8)}
    assert client.picture(sample, field="loss_mask").getextrema() == (77, 77)


def test_stacked_noise_and_pairs_are_single_samples(tmp_path, serve):
    client = serve(write(tmp_path / "noise", stacked(2)))
    tiles = client.tiles(sort="hpsv2", descending=True)
    assert [tile["notes"] for tile in tiles[:2]] == [["hpsv2 1.5"], ["hpsv2 1.25"]]
    first, second = (client.picture(client.sample(tile["key"]), field="latents") for tile in tiles[:2])
    assert first.size == (4, 4) and not np.array_equal(first, second)
    build_sets_of_pairs_and_clips(tmp_path, tmp_path / "sources")
    client = serve(tmp_path / "preferences")
    winner = client.tiles(where="preferred == 1")[0]
    partner = client.sample(client.sample(winner["key"])["partner"])
    assert (winner["notes"][0], partner["partner"], dict(partner["facts"])["preference"]) == (
        "winner",
        winner["key"],
        "loser",
    )
    assert client.apply(client.selection([[0, 1]]), kind="remove")["changed"] == 2


def test_a_damaged_sample_is_one_tile_with_its_cause(photos, serve):
    [shard] = (photos / "train").glob("*.tar")
    with tarfile.open(shard) as archive:
        places = [
            archive.getmember(name).offset_data
            for name in (f"{record(3)['key']}.caption.txt", f"{record(6)['key']}.jpg")
        ]
    with open(shard, "r+b") as file:
        for place in places:
            file.seek(place + 2)
            file.write(b"?")
    client = serve(photos)
    assert [i for i, tile in enumerate(client.tiles()) if "error" in tile] == [3]
    sample = client.sample(record(6)["key"])
    assert [one["name"] for one in sample["fields"] if "error" in one] == ["image"]
    assert sample["captions"] == [record(6)["caption"]]
    assert b"000000.tar" in client.media("picture", sample, 400, side=64)
    client.apply(client.selection([[3, 4], [6, 7]]), kind="remove")
    assert len(list(wdsgen.Dataset(photos))) == 38


def test_skipped_samples_are_listed_with_their_cause(tmp_path, serve):
    (source := tmp_path / "source").mkdir()
    (source / "good.jpg").write_bytes(data := encoded(scene(64, 64), "JPEG"))
    (source / "cut.jpg").write_bytes(data[: len(data) // 2])
    wdsgen.convert(source, tmp_path / "set", on_error="skip", workers=1)
    client = serve(tmp_path / "set")
    [skipped] = client.ask("skipped", version=1)["samples"]
    assert (
        client.ask("about")["skipped"] == 1 and skipped["origin"] == "cut.jpg" and "cut" in skipped["cause"]
    )


def sound_of(data):
    with av.open(io.BytesIO(data)) as file:
        return (
            np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
            if file.streams.audio
            else None
        )


def frames_of(data):
    return numbers_in(np.stack([pixels for _, pixels in all_frames(data)]).transpose(3, 0, 1, 2))


def test_a_span_plays_its_own_frames_and_sound_and_a_long_video_plays_in_parts(tmp_path, serve):
    (source := tmp_path / "source").mkdir()
    (source / "film.mp4").write_bytes(
        with_sound(numbered_video(160), sweep(np.arange(480_000) / 48_000)[None], 48_000)
    )
    (source / "clips.csv").write_text("video,start,end,caption\nfilm.mp4,4,6,a span\n")
    wdsgen.convert(source / "clips.csv", tmp_path / "spans", workers=1)
    client = serve(tmp_path / "spans")
    sample = client.sample(client.keys()[0])
    clip = client.media("clip", sample, field=sample["views"][0]["field"])
    assert frames_of(clip) == list(range(64, 96))
    assert time_in_sweep(sound_of(clip), 48_000) == pytest.approx(4, abs=0.02)
    assert numbers_in(np.asarray(client.picture(sample)).transpose(2, 0, 1)[:, None])[0] in (79, 80)

    client = serve(write(tmp_path / "long", [{"__key__": "a", "mkv": numbered_video(101, 3, "mkv")}]))
    sample = client.sample("a")
    parts = [
        client.media("clip", sample, field="mkv", part=part) for part in range(sample["views"][0]["parts"])
    ]
    assert len(parts) == 3 and sound_of(parts[0]) is None
    assert [number for part in parts for number in frames_of(part)] == list(range(101))


def mixing(images):
    """Latents that are a linear mix of each cell's colours."""
    cells = torch.nn.functional.avg_pool2d(images, 4)
    return torch.einsum(
        "oc,bchw->bohw", torch.tensor([[1.0, -2, 0], [0, 1, 3], [-1, 0, 1], [2, 2, 2]]), cells
    )


def test_latents_beside_pictures_get_the_pictures_colours(photos, serve):
    wdsgen.encode(photos, vae=mixing, size=64)
    client = serve(photos)
    sample = client.sample(record(1)["key"])
    assert sample["crop"]["box"] == [0, 50, 200, 250]
    expected = scene(200, 300, seed=1).crop(sample["crop"]["box"]).resize((16, 16), Image.Resampling.BOX)
    assert psnr(client.picture(sample, field="latents"), expected) > 30


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def folder_of(name):
        if not (folder := tmp_path_factory.getbasetemp() / f"browsed-{name}").exists():
            build(name).save_pretrained(folder)
        return str(folder)

    return folder_of


def encoded_set(folder, model, captions, **options):
    samples = [
        {"__key__": str(i), "png": scene(96, 64, i), "caption.txt": text} for i, text in enumerate(captions)
    ]
    return wdsgen.encode(
        write(folder / "pixels", samples), folder / "set", model=model, size=64, workers=1, **options
    )


def test_the_vae_decodes_the_stored_latents_as_it_does_by_itself(models, tmp_path, serve):
    encoded_set(tmp_path, models("flux"), ["a"], flip=True)
    client = serve(tmp_path / "set", vae=models("flux"))
    sample, vae = client.sample("0"), build("flux").vae
    assert [view["field"] for view in sample["views"]] == ["latents", "latents@flip"]
    with torch.no_grad():
        pixels = vae.decode(wdsgen.Dataset(tmp_path / "set")[0]["latents"][None].float()).sample[0]
    expected = Image.fromarray(((pixels.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
    as_jpeg = Image.open(io.BytesIO(encoded(expected, "JPEG", quality=90)))
    assert psnr(client.picture(sample, field="latents", decodes="true"), as_jpeg) > 35


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sdxl", {}),
        ("flux", {"text_length": 24}),
        ("qwen_image", {"text_length": 300}),
        ("klein", {"text_length": 64}),
    ],
)
def test_the_cut_is_where_later_words_stop_changing_the_embedding(
    models, tmp_path, serve, monkeypatch, family, options
):
    caption = " ".join(["a cat and a dog"] * 60)
    encoded_set(tmp_path, models(family), [caption], **options)
    client = serve(tmp_path / "set")
    assert client.sample("0")["crop"]["to"] == [64, 64]
    assert client.ask("cut", caption="a cat")["kept"] is None
    kept = client.ask("cut", caption=caption)["kept"]
    # A word that the cut goes through counts as cut, and so does a template's end, of a token for each byte.
    margin = {"qwen_image": 45, "klein": 25}.get(family, 8)
    changed = [caption[:at] + " x" * 400 for at in (kept - 3, kept + margin)]
    (tmp_path / "again").mkdir()
    encoded_set(tmp_path / "again", models(family), [caption, *changed], **options)
    whole, before, after = (wdsgen.Dataset(tmp_path / "again/set")[key]["text"] for key in "012")
    assert torch.allclose(whole, after, atol=1e-4) and not torch.allclose(whole, before, atol=1e-4)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert not serve(tmp_path / "set").ask("about")["has_text_model"]
    assert serve(tmp_path / "pixels", model=models(family)).ask("about")["has_text_model"]


@pytest.mark.parametrize("family", ["flux2", "klein"])
def test_encode_counts_the_template_of_flux_2_in_its_cut(models, tmp_path, family):
    report = encoded_set(tmp_path, models(family), ["a", "a" * 505])
    assert report.counts["captions cut"] == 1


def test_stable_diffusions_latents_have_true_colours_without_their_pictures(tmp_path, serve):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    except Exception as error:
        pytest.skip(f"the VAE cannot be downloaded ({type(error).__name__})")
    colours = {"red": (190, 50, 40), "green": (60, 150, 60), "blue": (50, 70, 190)}
    pixels = write(
        tmp_path / "pixels",
        [{"__key__": key, "png": Image.new("RGB", (64, 64), one)} for key, one in colours.items()],
    )
    wdsgen.encode(pixels, tmp_path / "set", vae="stabilityai/sd-vae-ft-mse", size=64, workers=1)
    client = serve(tmp_path / "set")
    for key, colour in colours.items():
        drawn = np.asarray(client.picture(client.sample(key), field="latents")).mean((0, 1))
        assert drawn.argmax() == np.argmax(colour) and np.abs(drawn - colour).mean() < 45
