"""Mirrored latents, several captions and several resolutions: stored once, and read one at a time."""

import json
import shutil
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import webdataset as wds

import wdsgen
from benchmarks import variants as benchmark
from tests.encoding.direct import assert_close, by_origin, cropped
from tests.encoding.variant_sets import (
    COUNT,
    SIZES,
    Logged,
    captions_of,
    check_picture,
    check_text,
    embed,
    encode,
    number_of,
    rows_of,
    teacher,
    vae,
    write_folder,
    write_rows,
)
from tests.stages.helpers import plain, write
from wdsgen import (
    Dataset,
    Loader,
    Mixture,
    WdsgenError,
    WdsgenWarning,
    bucket_batch,
    cfg_dropout,
    decode,
    pick_caption,
    recipes,
)
from wdsgen.cli.main import main
from wdsgen.preview import batches as preview


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("variants") / "photos")


@pytest.fixture(scope="module")
def encoded(folder):
    assert encode(folder, folder.parent / "set").shards > 1
    return folder.parent / "set"


@pytest.fixture(scope="module")
def with_images(folder):
    encode(folder, folder.parent / "with-images", size=48, keep_images=True, image_format="png", teacher=None)
    return folder.parent / "with-images"


def epochs(batches, count=8):
    return [batch for _ in range(count) for batch in batches]


def check_captions(seen):
    """Samples have only their own captions, and the first to the fourth are all drawn."""
    assert seen.keys() == set(range(COUNT))
    assert {captions_of(i).index(caption) for i in seen for caption in seen[i]} == {0, 1, 2, 3}
    assert sum(map(len, seen.values())) > 2 * COUNT


def check_all(batches, folder):
    """Every row is consistent, and the draws change from epoch to epoch."""
    sides, seen = set(), defaultdict(set)
    for row in rows_of(batches):
        check_text(row)
        sides.add((number_of(row), check_picture(row, folder)))
        if not row.get("dropped"):
            seen[number_of(row)].add(row["caption"])
    assert len(sides) > 1.5 * COUNT
    check_captions(seen)


def passing(batches):
    yield from batches


def reversing(batches):
    for samples in batches:
        yield samples[::-1]


def drawing():
    return [bucket_batch(4), decode(flip=True), pick_caption(), cfg_dropout(0.1)]


READERS = {
    "threads": lambda data, *stages: Loader(data, *stages, processes=False),
    "processes": lambda data, *stages: Loader(data, *stages, processes=True, threads=1),
    "before decode": lambda data, first, *rest: Loader(data, first, reversing, *rest, threads=0),
    "before pick_caption": lambda data, *stages: Loader(data, *stages[:2], passing, *stages[2:], threads=0),
    "read_shards": lambda data, *stages: wds.DataPipeline(
        lambda: [data], wdsgen.read_shards(), *stages[:-1], cfg_dropout(0.1, null=data.null)
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("resolution", [None, 48])
def test_all_of_a_sample_follows_its_drawn_side_and_caption(encoded, folder, reader, resolution):
    batches = epochs(READERS[reader](Dataset(encoded, resolution=resolution), *drawing()))
    check_all(batches, folder)
    assert max(batch["target_size"].prod(1).max() for batch in batches) == (resolution or 64) ** 2
    assert not [key for batch in batches for key in batch if "@" in key or key == "__captions__"]


def test_a_plain_pipeline_of_urls_draws_among_the_variants(encoded, folder):
    shards = wds.SimpleShardList(Dataset(encoded).urls)
    check_all(epochs(wds.DataPipeline(shards, wdsgen.read_shards(), *drawing()[:-1])), folder)


def test_lone_samples_have_the_same_keys_however_many_captions(encoded):
    samples = list(decode()(wdsgen.read_shards()([Dataset(encoded)])))
    assert len({frozenset(sample) for sample in samples}) == 1


def test_without_a_draw_a_sample_is_unmirrored_and_has_its_own_caption(encoded, folder):
    dataset = Dataset(encoded, resolution=48)
    assert dataset.variants == {"flip": True, "captions": 4, "resolutions": [64, 48]}
    for row in [*dataset, *rows_of(Loader(dataset, bucket_batch(2), decode()))]:
        check_text(row)
        assert not check_picture(row, folder) and row["caption"] == captions_of(number_of(row))[0]


@pytest.mark.parametrize("reader", ["threads", "before decode", "read_shards"])
def test_kept_images_are_mirrored_with_their_latents(with_images, folder, reader):
    batches = epochs(READERS[reader](Dataset(with_images), *drawing()))
    assert "image" in batches[0]
    check_all(batches, folder)


def test_mirrored_latents_are_the_vaes_of_the_mirrored_pixels(folder, pipeline, tmp_path):
    from diffusers import AutoencoderKL

    wdsgen.encode(folder, tmp_path / "set", vae=pipeline, size=32, flip=True)
    bare = AutoencoderKL.from_pretrained(pipeline / "vae").eval().requires_grad_(False)
    rows = rows_of(Loader(tmp_path / "set", bucket_batch(COUNT), decode(flip=True)))
    masked = {number_of(row): row for row in rows if number_of(row) % 2}
    mirrored = {number: row for number, row in masked.items() if row["loss_mask"][0, 0, 0] == 0}
    assert 0 < len(mirrored) < len(masked)
    for number, row in mirrored.items():
        pixels = cropped(folder / f"{number:02d}.png", 32, 32) * 2 - 1
        assert_close(row["latents"], bare.encode(pixels.flip(-1)).latent_dist.mean[0])


def test_draws_are_the_same_on_any_storage_world_size_and_after_a_resume(encoded, folder):
    def loader(url, batch_size=4, **options):
        return Loader(url, bucket_batch(batch_size), *drawing()[1:], **{"processes": False} | options)

    def drawn(batches):
        return [(row["__key__"], row["caption"], row["latents"].tolist()) for row in rows_of(batches)]

    expected = epochs(loader(encoded), 2)
    encode(folder, "memory://variants/set")
    assert plain(epochs(loader("memory://variants/set"), 2)) == plain(expected)

    ranks = [epochs(loader(encoded, 2, rank=rank, world_size=2), 2) for rank in range(2)]
    for whole, *parts in zip(expected, *ranks, strict=True):
        assert sorted(drawn(parts)) == sorted(drawn([whole]))

    first, second = loader(encoded), loader(encoded)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert plain(epochs(second, 2)) == plain(expected[1:])


def test_where_and_buckets_follow_the_resolution(encoded):
    dataset = Dataset(encoded, resolution=48, where=lambda s: (s.latent_width == 6) & (s.width == 80))
    batches = list(Loader(dataset, bucket_batch({(6, 6): 2}), decode()))
    assert [batch["latents"].shape for batch in batches] == [(2, 3, 6, 6)] * 2
    assert not len(Dataset(encoded, where=lambda s: (s.latent_width == 6) & (s.width == 80)))
    with pytest.raises(WdsgenError, match=r"no resolution 32\. Pass one that it has: 64, 48"):
        Dataset(encoded, resolution=32)


def test_a_mixture_trains_on_both_resolutions(encoded, folder):
    mixture = Mixture([Dataset(encoded, resolution=side) for side in (48, 64)])
    batches = epochs(Loader(mixture, *drawing(), threads=0), 4)
    check_all(batches, folder)
    assert {(6, 6), (8, 8)} < {batch["latents"].shape[2:] for batch in batches}


def test_trimmed_text_is_padded_to_the_longest_drawn_caption(encoded):
    for batch in epochs(Loader(encoded, bucket_batch(2), decode(), pick_caption()), 4):
        assert batch["text"].shape[1] == max(map(len, batch["caption"]))


def test_embeddings_are_drawn_without_their_caption_and_cast(encoded):
    stages = [bucket_batch(2), decode(fields=["text"], dtype="float16"), pick_caption()]
    for batches in (
        Loader(encoded, *stages),
        wds.DataPipeline(lambda: [Dataset(encoded)], wdsgen.read_shards(), *stages),
    ):
        seen = defaultdict(set)
        for row in rows_of(epochs(batches)):
            assert row["text"].dtype == torch.float16 and "caption" not in row
            seen[number_of(row)].add("".join(map(chr, row["text"][row["mask"], 0].int())))
        check_captions(seen)


@pytest.fixture
def one_embedding(tmp_path):
    """As the first release encoded: several captions, and the first one's embedding."""
    first = {key: value[0] for key, value in embed(["first"]).items()}
    sample = {f"{key}.npy": value for key, value in first.items()}
    sample |= {"latents.npy": torch.zeros(3, 6, 6), "latents_std.npy": torch.zeros(3, 6, 6)}
    sample |= {"caption.txt": "first", "json": {"captions": ["first", "second"]}}
    return write(tmp_path / "old", [sample | {"loss_mask.png": torch.ones(48, 48).byte().numpy()}] * 4)


def test_a_set_with_one_embedding_warns_and_the_sets_mixed_with_it_stay_paired(with_images, one_embedding):
    stages = [bucket_batch(4), decode(fields=one_embedding.fields), pick_caption()]
    with pytest.warns(WdsgenWarning, match="the first one's cached"):
        rows = rows_of(epochs(Loader(Mixture([one_embedding, with_images]), *stages, threads=0)))
    assert {row["caption"] for row in rows if row["dataset"] == 0} == {"first"}
    assert len({row["caption"] for row in rows if row["dataset"] == 1}) > 2 * COUNT
    for row in rows:
        if row["dataset"] == 1:
            check_text(row)

    with pytest.raises(WdsgenError, match="encode --flip"):
        Loader(Mixture([with_images, one_embedding]), stages[0], decode(fields=["latents"], flip=True))


def test_the_warning_is_shown_when_workers_make_the_batches(one_embedding, capfd):
    list(Loader(one_embedding, bucket_batch(4), decode(), pick_caption(), processes=True, threads=1))
    assert "the first one's cached pooled and text" in capfd.readouterr().err


def test_a_set_of_the_first_release_has_no_variants_and_no_warning():
    dataset = Dataset(Path(__file__).parents[1] / "first_release" / "plain")
    assert dataset.variants == {"flip": False, "captions": 1, "resolutions": []}
    with warnings.catch_warnings(action="error"):
        rows = rows_of(Loader(dataset, bucket_batch(2), decode(size=4), pick_caption(), threads=0))
    assert {row["caption"] for row in rows} == {f"café {i}" for i in range(14)}


def test_the_lora_recipe_draws_what_all_of_a_mixture_has(with_images, one_embedding):
    rows = rows_of(epochs(recipes.lora(with_images, 4, threads=0)))
    assert len({(row["__key__"], row["loss_mask"][0, 0, 0].item()) for row in rows}) > COUNT + 3
    assert len({row["caption"] for row in rows}) > 2 * COUNT

    for sets in ([with_images, one_embedding], [one_embedding, with_images]):
        with pytest.warns(WdsgenWarning, match="the first one's cached"):
            rows = rows_of(epochs(recipes.lora(Mixture(sets), 4, threads=0)))
        assert len({row["caption"] for row in rows}) > 2 * COUNT and "target_size" not in rows[0]


def test_tag_orders_keep_their_first_tags_and_equal_captions_are_encoded_once(tmp_path):
    captions = ["k, l, a, b, c", "k, l, a, b, c", "k,l,a,b", "k"]
    write(tmp_path / "source", [{"caption.txt": caption} for caption in ["probe", *captions * 8]])
    model = Logged(embed)
    wdsgen.encode(tmp_path / "source", tmp_path / "set", text_encoder=model, caption_variants=4, keep_tags=2)
    texts = [text for text in model.inputs if text not in ("", "probe")]
    assert len(texts) == len(set(texts)) == 4 + 2 + 1
    assert {"k, l, a, b, c", "k,l,a,b", "k, l, b, a", "k"} < set(texts)
    assert all(text[:6] == "k, l, " and sorted(text[6::3]) == [*"abc"] for text in texts if "c" in text)

    rows = rows_of(epochs(Loader(tmp_path / "set", bucket_batch(11), decode(), pick_caption()), 4))
    assert {row["caption"] for row in rows} == {*texts, "probe"}
    for row in rows:
        check_text(row)


def test_a_missing_caption_is_empty_as_in_convert(pictures, tmp_path):
    for name in ("00.txt", "05.txt"):
        (pictures / name).unlink()
    reports = [
        wdsgen.convert(pictures, tmp_path / "converted", workers=1),
        wdsgen.encode(pictures, tmp_path / "set", text_encoder=embed, size=32),
    ]
    assert [report.counts["missing captions"] for report in reports] == [2, 2]
    converted, samples = by_origin(tmp_path / "converted"), by_origin(tmp_path / "set")
    for origin, sample in samples.items():
        assert (sample["caption"], sample["__key__"]) == (
            converted[origin]["caption"],
            converted[origin]["__key__"],
        )
        assert sample["mask"].sum() == max(len(sample["caption"]), 1)


def test_an_empty_caption_is_not_drawn_beside_listed_ones(tmp_path):
    write(tmp_path / "source", [{"caption.txt": "", "json": {"captions": ["a", "b"]}}] * 16)
    wdsgen.encode(tmp_path / "source", tmp_path / "set", text_encoder=embed)
    [batch] = Loader(tmp_path / "set", bucket_batch(16), decode(), pick_caption())
    assert set(batch["caption"]) == {"a", "b"}


def test_rewriting_reaches_the_listed_captions_for_later_runs_and_readers(tmp_path):
    write(tmp_path / "source", [{"caption.txt": "TOK", "json": {"captions": ["TOK", "a TOK"]}}] * 16)
    wdsgen.encode(tmp_path / "source", tmp_path / "first", text_encoder=embed, replace=["TOK=sks"])
    wdsgen.encode(tmp_path / "first", tmp_path / "second", text_encoder=embed)
    [batch] = Loader(tmp_path / "second", bucket_batch(16), decode(), pick_caption())
    assert set(batch["caption"]) == {"sks", "a sks"}


def test_converting_again_keeps_every_variant_key_and_original_size(encoded, folder, tmp_path):
    wdsgen.convert(encoded, tmp_path / "set", workers=1)
    assert not wdsgen.verify(encoded).problems and not wdsgen.verify(tmp_path / "set").problems
    check_all(epochs(Loader(Dataset(tmp_path / "set", resolution=48), *drawing(), threads=0)), folder)
    assert {row["__key__"] for row in Dataset(tmp_path / "set")} == {
        row["__key__"] for row in Dataset(encoded)
    }
    for width, height in SIZES:
        assert len(Dataset(tmp_path / "set", where=lambda s: (s.width == width) & (s.height == height))) == 4  # noqa: B023


def test_another_text_encoder_keeps_the_latents_and_leaves_none_of_the_old_fields(encoded, folder, tmp_path):
    wdsgen.encode(
        encoded, tmp_path / "set", text_encoder=lambda texts: (embed(texts)["text"], embed(texts)["mask"])
    )
    dataset = Dataset(tmp_path / "set", resolution=48)
    assert not {"pooled", "ids"} & {*dataset.fields, *dataset.null}
    assert not [name for sample in wdsgen.read_shards()(dataset.urls) for name in sample if "ids" in name]
    check_all(epochs(Loader(dataset, *drawing(), threads=0)), folder)
    assert all(sample["__key__"] in dataset for sample in Dataset(encoded))


def test_a_teacher_that_is_added_later_follows_the_stored_flip(with_images, folder, tmp_path):
    wdsgen.encode(with_images, tmp_path / "set", teacher=teacher, size=48)
    batches = epochs(Loader(tmp_path / "set", *drawing(), threads=0))
    assert "teacher" in batches[0]
    check_all(batches, folder)


def test_another_vae_leaves_none_of_the_old_variants(with_images, tmp_path):
    wdsgen.encode(with_images, tmp_path / "set", vae=vae, size=24)
    assert Dataset(tmp_path / "set").variants == {"flip": False, "captions": 4, "resolutions": []}
    names = {name for sample in wdsgen.read_shards()(Dataset(tmp_path / "set").urls) for name in sample}
    assert not [name for name in names if "@flip" in name]


def test_inspect_names_the_variants_and_its_snippet_draws_among_them(encoded, folder, capsys):
    assert main(["inspect", str(encoded), "--resolution=48"]) == 0
    assert "mirrored latents; up to 4 captions; resolutions 64, 48 (shown: 48)" in capsys.readouterr().out
    assert main(["inspect", str(encoded), "--resolution=48", "--json"]) == 0
    facts, names = json.loads(capsys.readouterr().out), {}
    assert {"width": 6, "height": 6, "samples": 8} in facts["splits"]["train"]["buckets"]
    exec(facts["python"], names)
    rows = rows_of(epochs(names["loader"], 8))
    assert max(row["target_size"].prod() for row in rows) == 48 * 48
    assert {row["loss_mask"][0, 0, 0].item() for row in rows} == {0, 1}
    assert len({row["caption"] for row in rows}) > 2 * COUNT


def test_preview_shows_the_draws_of_a_run_at_its_resolution(encoded, tmp_path, monkeypatch):
    drawn, real = [], preview.rows_of
    monkeypatch.setattr(
        preview, "rows_of", lambda batches, *rest: drawn.extend(batches) or real(batches, *rest)
    )
    command = ["preview", str(encoded), "--resolution=48", "--batch-size=4", f"--output={tmp_path}/sheet.png"]
    assert main(command) == 0
    stages = [bucket_batch(4), decode(flip=True), wdsgen.sample_latents(), pick_caption()]
    assert plain(drawn) == plain(list(Loader(Dataset(encoded, resolution=48), *stages)))
    assert main([*command, "--key", drawn[0]["__key__"][0]]) == 0
    assert drawn[-1]["latents"].shape[1:] == drawn[0]["latents"].shape[1:]


@pytest.mark.parametrize("read", [benchmark.read_from_disk, benchmark.read_over_http])
def test_an_epoch_reads_only_the_drawn_variants(tmp_path, read):
    if read is benchmark.read_from_disk and not Path("/proc/self/io").exists():
        pytest.skip("this system does not count a process's reads")
    benchmark.write_sets(tmp_path, benchmark.SD15, 32)
    counts, values = read(tmp_path), 32 * 2 * (2 * 4 * 64 * 64 + 77 * 768)
    assert values < counts["variants"] <= 1.1 * counts["plain"] < 1.2 * values


def test_verify_finds_damage_in_a_variant(encoded, tmp_path):
    shutil.copytree(encoded, tmp_path / "set")
    shard = Path(Dataset(tmp_path / "set").urls[0])
    data = bytearray(shard.read_bytes())
    data[data.index(b"latents@48px@flip.npy") + 700] ^= 1
    shard.chmod(0o644)
    shard.write_bytes(data)
    assert wdsgen.verify(tmp_path / "set").problems


def test_stock_webdataset_sees_variants_as_further_members(encoded, folder):
    samples = list(wds.WebDataset(Dataset(encoded).urls, shardshuffle=False).decode())
    [sample] = [one for one in samples if number_of(one) == 2]
    assert sample["caption@c2.txt"] == captions_of(2)[2] and "caption@c3.txt" not in sample
    pixels = cropped(folder / "02.png", 48, 48).flip(-1)
    assert_close(torch.tensor(sample["latents@48px@flip.npy"]), vae(2 * pixels - 1)[0][0])


def test_hugging_face_datasets_reads_a_set_whose_samples_have_equally_many_captions(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = write_folder(tmp_path / "photos")
    write_rows(folder, lambda i: [f"{i} a", f"{i} b"])
    encode(folder, tmp_path / "set", size=32)
    found = datasets.load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))["train"]
    assert set(found["caption@c1.txt"]) == {f"{i} b" for i in range(COUNT)}


def test_the_estimated_size_counts_every_caption(tmp_path):
    captions = [f"caption {n}" for n in range(5)]
    write(tmp_path / "source", [{"caption.txt": captions[0], "json": {"captions": captions}}] * 8)

    def wide(texts):
        return torch.zeros(len(texts), 77, 768)

    estimate = wdsgen.encode(tmp_path / "source", tmp_path / "set", text_encoder=wide, dry_run=True).size
    size = wdsgen.encode(tmp_path / "source", tmp_path / "set", text_encoder=wide).size
    assert estimate == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vae": None, "size": 32}, "--flip stores mirrored latents, so it needs a VAE"),
        ({"keep_images": True}, "Several --resolutions are for latents alone"),
        ({"size": 32, "resolutions": [32]}, "takes the place of --size"),
        ({"resolutions": "32,large"}, "A resolution must be"),
        ({"text_encoder": None, "trim_text": False, "caption_variants": 2}, "needs a text model"),
    ],
)
def test_options_that_cannot_work_are_refused(folder, tmp_path, options, message):
    with pytest.raises(WdsgenError, match=message):
        encode(folder, tmp_path / "set", **options)
