import io
import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, by_origin, cropped, shrink, spell
from wdsgen import WdsgenError
from wdsgen.codecs.limits import Limits
from wdsgen.conversion.model_source import StoredOutputs
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.models.text.lone_encoder import TextEncoder
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.preparer import Preparer
from wdsgen.jobs.samples import LazySample
from wdsgen.write.sample import Sample


def tars(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*.tar")}


def test_photographs_go_through_encode_and_train_a_step(shared_data, pipeline, t5, dinov2, tmp_path):
    buckets = [(32, 32), (40, 24), (24, 40)]
    models = {"vae": pipeline, "text_encoder": t5, "teacher": dinov2}
    report = wdsgen.encode(
        shared_data / "parquet", tmp_path, **models, aspect_buckets=buckets, trim_text=True
    )
    assert report.samples == {"train": 27}

    stages = wdsgen.bucket_batch(4), wdsgen.decode(), wdsgen.sample_latents(), wdsgen.cfg_dropout(0.5)
    denoise, condition = torch.nn.Conv2d(4, 384, 3, padding=1), torch.nn.Linear(512, 384)
    optimiser = torch.optim.SGD([*denoise.parameters(), *condition.parameters()], lr=0.1)
    null, seen, dropped = wdsgen.Dataset(tmp_path).null["text"], 0, 0

    def loss_of(batch):
        text = (batch["text"] * batch["mask"][..., None]).mean(1, keepdim=True)
        features = denoise(batch["latents"]).flatten(2).transpose(1, 2) + condition(text)
        return (features - batch["teacher"]).square().mean()

    for batch in wdsgen.Loader(tmp_path, *stages, threads=0):
        optimiser.zero_grad()
        (before := loss_of(batch)).backward()
        optimiser.step()
        assert loss_of(batch) < before
        for text, mask in zip(batch["text"][batch["dropped"]], batch["mask"][batch["dropped"]], strict=True):
            assert torch.equal(text[mask], null)
        seen, dropped = seen + int(batch["valid"].sum()), dropped + int(batch["dropped"].sum())
    assert seen == 27
    assert 0 < dropped < 27


def test_each_image_is_encoded_in_a_batch_of_its_nearest_bucket(pictures, tmp_path):
    shapes = []

    def vae(images):
        shapes.append(tuple(images.shape))
        return shrink(images), torch.ones_like(shrink(images))

    wdsgen.encode(pictures, tmp_path / "set", vae=vae, aspect_buckets="48x32,32x48,40x40", batch_size=4)
    assert {(4, 3, 32, 48), (4, 3, 48, 32), (4, 3, 40, 40)} == set(shapes[-3:])
    for origin, sample in by_origin(tmp_path / "set").items():
        width, height = (side // 2 for side in Image.open(pictures / origin).size)
        assert_close(sample["latents"], shrink(cropped(pictures / origin, width, height) * 2 - 1)[0])
        assert sample["caption"] == (pictures / origin).with_suffix(".txt").read_text()


def test_images_far_from_every_bucket_are_counted_or_listed(pictures, tmp_path):
    kept = wdsgen.encode(pictures, tmp_path / "kept", vae=shrink, aspect_buckets=[(96, 64)])
    assert (kept.counts["images far from every aspect bucket"], kept.counts["images enlarged"]) == (4, 8)
    buckets = wdsgen.aspect_buckets([(96, 64)], outliers="drop")
    left = wdsgen.encode(pictures, tmp_path / "left", vae=shrink, aspect_buckets=buckets, on_error="skip")
    assert (left.samples, left.skipped) == ({"train": 8}, 4)


def test_a_set_keeps_its_classes_groups_splits_and_cropped_masks(tmp_path):
    # The left third of the picture is red and masked out, so the square crop begins with 8 such columns.
    pixels, mask = np.zeros((32, 48, 3), np.uint8), np.full((32, 48), 255, np.uint8)
    pixels[:, :16, 0], mask[:, :16] = 255, 0
    for split, count in (("train", 4), ("val", 2)):
        with wdsgen.Writer(tmp_path / "photos", split=split, classes=["cat", "dog"]) as writer:
            for i in range(count):
                fields = {"png": pixels, "loss_mask.png": mask, "cls": i % 2, "json": {"i": i}}
                writer.write({**fields, "caption.txt": "A TOK in Tokyo", "__group__": i // 2})
    report = wdsgen.encode(
        tmp_path / "photos",
        tmp_path / "set",
        vae=shrink,
        text_encoder=spell,
        size=32,
        keep_images=True,
        lower=True,
        replace=["TOK=<s0>"],
    )
    assert report.samples == {"train": 4, "val": 2}
    dataset = wdsgen.Dataset(tmp_path / "set")
    assert dataset.classes == ["cat", "dog"]
    for sample in (dataset[i] for i in range(4)):
        assert (sample["cls"], sample["group"]) == divmod(sample["meta"]["i"], 2)[::-1]
        assert sample["caption"] == "a <s0> in tokyo"
        assert bytes(sample["text"][:, 0].int().tolist()) == b"a <s0> i"
        assert np.array_equal(sample["image"].permute(1, 2, 0), pixels[:, 8:40])
        assert sample["loss_mask"].tolist() == [[[0, 1, 1, 1]] * 4] * 3


def test_a_rotated_photograph_is_encoded_upright(shared_data, tmp_path):
    wdsgen.encode(
        shared_data / "exif/Landscape_[168].jpg", tmp_path, vae=shrink, aspect_buckets="96x64,64x96"
    )
    upright = shrink(cropped(shared_data / "exif/Landscape_1.jpg", 96, 64) * 2 - 1)[0]
    errors = [float((sample["latents"] - upright).abs().mean()) for sample in by_origin(tmp_path).values()]
    assert len(errors) == 3
    assert max(errors) < 0.02


@pytest.mark.parametrize(
    ("stored", "turn", "size", "expected"),
    [
        # Resized to 96×64, of which 16 columns go on each side.
        ((300, 200), 1, 64, (300, 200, 0, 16, 64, 64)),
        # Upright it is 200×300, and resized 64×96.
        ((300, 200), 6, (64, 32), (200, 300, 32, 0, 64, 32)),
        # Enlarged to 91×64. The scripts round 13.5 to 14.
        ((10, 7), 1, 64, (10, 7, 0, 14, 64, 64)),
    ],
)
def test_size_columns_are_measured_as_in_sdxls_training_scripts(stored, turn, size, expected):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = turn
    Image.new("RGB", stored).save(file, "JPEG", exif=exif)
    sample = Sample({"jpg": file.getvalue()}, columns={"repeats": 10})
    prepare = Preparer(EncodeOptions(vae=shrink, size=size), set(), Limits())
    carried = prepare(LazySample("a.jpg", lambda: sample), sample, StoredOutputs({})).carried
    width, height, top, left, target_width, target_height = expected
    assert carried.columns == {"repeats": 10, "width": width, "height": height}
    found = [
        carried.fields[f"{key}.npy"].tolist() for key in ("original_size", "crop_top_left", "target_size")
    ]
    assert found == [[height, width], [top, left], [target_height, target_width]]


@pytest.mark.parametrize(("stale", "side"), [(set(), 64), ({"latents"}, 32)])
def test_size_columns_stay_with_the_latents_that_they_describe(stale, side):
    sample = {
        "png": Image.new("RGB", (32, 32)),
        "latents.npy": np.ones((4, 4, 4)),
        "target_size.npy": np.array([64, 64]),
    }
    prepare = Preparer(EncodeOptions(teacher=shrink, size=32), stale, Limits())
    sample = Sample(sample)
    assert (
        prepare(LazySample("a.png", lambda: sample), sample, StoredOutputs({}))
        .carried.fields["target_size.npy"]
        .tolist()
        == [side] * 2
    )


def test_a_batch_too_large_for_the_gpu_is_halved_until_it_fits(pictures, tmp_path):
    sizes = []

    def vae(images):
        sizes.append(len(images))
        if len(images) > 3:
            raise torch.cuda.OutOfMemoryError
        return shrink(images)

    with pytest.warns(wdsgen.WdsgenWarning, match="ran out of memory on a batch of"):
        wdsgen.encode(pictures, tmp_path / "set", vae=vae, text_encoder=spell, size=16)
    assert sizes[-6:] == [12, 6, 3, 3, 3, 3]
    samples = by_origin(tmp_path / "set")
    assert len(samples) == 12
    for origin, sample in samples.items():
        assert_close(sample["latents"], shrink(cropped(pictures / origin, 16, 16) * 2 - 1)[0])
        assert torch.equal(sample["text"], spell([sample["caption"]])[0][0])


def test_a_gpu_with_no_room_for_one_sample_stops_the_run_and_finished_shards_are_kept(pictures, tmp_path):
    room = [10]

    def vae(images):
        room[0] -= 1
        if room[0] < 0:
            raise torch.cuda.OutOfMemoryError
        return shrink(images)

    options = {"vae": vae, "size": 16, "batch_size": 1, "shard_size": "12KB", "on_error": "skip"}
    with pytest.raises(WdsgenError, match=r"out of memory on a single sample.*Finished shards are kept"):
        wdsgen.encode(pictures, tmp_path / "set", **options)
    room[0] = 100
    report = wdsgen.encode(pictures, tmp_path / "set", **options)
    assert report.reused > 0
    assert (report.samples, report.skipped) == ({"train": 12}, 0)


def test_a_later_run_adds_to_a_set_and_replaces_only_what_it_makes(pictures, pipeline, tmp_path):
    wdsgen.encode(pictures, tmp_path / "a", vae=pipeline, text_encoder=pipeline, size=32, keep_images=True)
    wdsgen.encode(tmp_path / "a", tmp_path / "b", text_encoder=spell, teacher=lambda images: images, size=32)
    before, after = by_origin(tmp_path / "a"), by_origin(tmp_path / "b")
    assert before.keys() == after.keys()
    for origin, sample in after.items():
        assert torch.equal(sample["latents"], before[origin]["latents"])
        assert (sample["text"].shape, sample["teacher"].shape) == ((8, 2), (8 * 8, 3))
        assert "pooled" not in sample
    dataset = wdsgen.Dataset(tmp_path / "b")
    assert (dataset.latent_scale, sorted(dataset.null)) == (0.36, ["mask", "text"])


def test_a_teachers_map_is_stored_row_by_row(pictures, tmp_path):
    wdsgen.encode(pictures, tmp_path / "set", vae=shrink, teacher=shrink, size=(48, 32))
    sample = wdsgen.Dataset(tmp_path / "set")[0]
    assert_close(sample["teacher"].view(4, 6, 3) * 2 - 1, sample["latents"].permute(1, 2, 0))


def test_a_bad_image_or_non_finite_output_costs_only_its_own_sample(pictures, tmp_path):
    Image.new("RGB", (64, 64)).save(pictures / "04.png")
    (pictures / "07.png").write_bytes((pictures / "07.png").read_bytes()[:-200])

    def vae(images):
        return shrink(images) / (images.amax((1, 2, 3), keepdim=True) > -1)

    with pytest.raises(WdsgenError, match=r"04\.png: the model gave latents with 48 infinite values"):
        wdsgen.encode(pictures / "0[0-5].*", tmp_path / "stopped", vae=vae, size=32)
    report = wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=32, on_error="skip")
    assert (report.samples, report.skipped) == ({"train": 10}, 2)
    skipped = (tmp_path / "set/.wdsgen/skipped.jsonl").read_text().splitlines()
    assert [json.loads(line)["origin"] for line in skipped] == ["04.png", "07.png"]


def test_an_interrupted_run_goes_on_to_the_same_bytes_and_loads_each_model_once(
    pictures, pipeline, tmp_path, monkeypatch
):
    loads, load = [], Pretrained.load
    monkeypatch.setattr(
        Pretrained, "load", lambda self, *a, **k: loads.append(self.flag) or load(self, *a, **k)
    )
    options = {"vae": pipeline, "text_encoder": pipeline, "size": 32, "shard_size": "24KB", "batch_size": 2}
    whole = wdsgen.encode(pictures, tmp_path / "whole", **options)
    assert whole.shards > 2
    assert sorted(loads) == ["--text-encoder", "--tokenizer", "--vae"]

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wdsgen.encode(pictures, tmp_path / "set", progress=interrupt, **options)
    with pytest.raises(WdsgenError, match="--size was"):
        wdsgen.encode(pictures, tmp_path / "set", **options | {"size": 16})
    assert 0 < wdsgen.encode(pictures, tmp_path / "set", **options).reused < whole.shards
    assert tars(tmp_path / "set") == tars(tmp_path / "whole")


def test_changed_weights_are_noticed(pictures, pipeline, tmp_path):
    vae = shutil.copytree(pipeline / "vae", tmp_path / "vae")
    wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=16)
    assert wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=16).reused == 1
    weights = vae / "diffusion_pytorch_model.safetensors"
    before, data = weights.stat(), bytearray(weights.read_bytes())
    data[-2] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(WdsgenError, match="--overwrite"):
        wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=16)


@pytest.mark.slow
def test_a_worker_for_each_gpu_gives_the_values_of_one_process(pictures, pipeline, tmp_path, monkeypatch):
    options = {"vae": pipeline, "size": 16, "shard_size": "16KB"}
    wdsgen.encode(pictures, tmp_path / "one", **options)
    monkeypatch.setattr(
        torch.cuda, "device_count", lambda: 2
    )  # each worker then finds none, and takes the CPU
    monkeypatch.setattr(Pretrained, "load", None)  # so this process can load nothing
    assert wdsgen.encode(pictures, tmp_path / "two", **options).shards > 1
    one, two = by_origin(tmp_path / "one"), by_origin(tmp_path / "two")
    assert list(one) == list(two)
    for origin, sample in two.items():
        assert_close(sample["latents"], one[origin]["latents"])


def test_a_loaded_model_stays_out_of_its_pickle(pipeline):
    model = TextEncoder(EncodeOptions(text_encoder=pipeline))
    before = pickle.dumps(model)
    model(["a cat"])
    assert pickle.dumps(model) == before


def test_shards_of_embeddings_have_the_size_asked_for_however_small_the_prompts(tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(f"prompt {i}" for i in range(60)))

    def embed(captions):
        return torch.ones(len(captions), 77, 768)

    wdsgen.encode(tmp_path / "train.txt", tmp_path / "set", text_encoder=embed, shard_size="3MB")
    sizes = [len(data) for data in tars(tmp_path / "set").values()]
    assert len(sizes) == 5
    assert max(sizes) < 3.6e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no model to run"),
        ({"vae": shrink}, "Give --size"),
        ({"vae": shrink, "size": 32, "aspect_buckets": 256}, "only one"),
        ({"vae": "P", "size": 30}, "multiples of 4"),
        ({"vae": "./absent", "size": 32}, "is not a folder"),
        ({"vae": "P/tokenizer", "size": 32}, "has no config.json"),
        ({"vae": "P/text_encoder", "size": 32}, "not a diffusers model"),
        ({"vae": 3, "size": 32}, "a hub name, a folder or a callable"),
        ({"vae": lambda images: images[0], "size": 32}, "a row for each sample"),
        ({"text_encoder": "P/vae"}, "not a transformers model"),
        ({"text_encoder": "P", "text_length": 13}, "at most 12 tokens"),
        ({"text_encoder": spell, "replace": "TOK"}, "WORD=TEXT"),
        ({"text_encoder": lambda captions: torch.ones(len(captions), 4)}, r"must be \[B, L, D\]"),
        ({"teacher": "P/text_encoder", "size": 32}, "not a DINOv2"),
        ({"vae": shrink, "teacher": lambda images: images[:, 0], "size": 32}, "latent grid of 4×4"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(pictures, pipeline, tmp_path, options, message):
    given = {k: f"{pipeline}{v[1:]}" if isinstance(v, str) and v[0] == "P" else v for k, v in options.items()}
    with pytest.raises(WdsgenError, match=message):
        wdsgen.encode(pictures, tmp_path / "set", **given)
    assert not (tmp_path / "set").exists()


def test_a_source_without_the_models_input_is_refused(tmp_path):
    image = io.BytesIO()
    Image.new("RGB", (8, 8)).save(image, "PNG")
    for name, sample in (("images", {"png": image.getvalue()}), ("captions", {"caption.txt": "a cat"})):
        with wdsgen.Writer(tmp_path / name) as writer:
            writer.write(sample)
    with pytest.raises(WdsgenError, match="no caption for the text encoder"):
        wdsgen.encode(tmp_path / "images", tmp_path / "set", text_encoder=spell)
    with pytest.raises(WdsgenError, match="no image to encode"):
        wdsgen.encode(tmp_path / "captions", tmp_path / "set", vae=shrink, size=8)


def test_weights_that_are_missing_are_never_made_up(pictures, pipeline, tmp_path):
    folder = shutil.copytree(pipeline / "text_encoder", tmp_path / "clip")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(WdsgenError, match="Name one with --tokenizer"):
        wdsgen.encode(pictures, tmp_path / "set", text_encoder=folder)
    with pytest.raises(WdsgenError, match="lacks 16 weights"):
        wdsgen.encode(pictures, tmp_path / "set", text_encoder=folder, tokenizer=pipeline)


def test_a_missing_extra_is_named(pictures, pipeline, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(WdsgenError, match=r"needs diffusers.*`encode` extra"):
        wdsgen.encode(pictures, tmp_path / "set", vae=pipeline, size=32)
