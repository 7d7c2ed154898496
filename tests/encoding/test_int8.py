"""Text in 8 bits a value."""

import io
import tarfile

import numpy as np
import pytest
import torch

import wdsgen

CAPTIONS = ["a cat, red, small", "a dog in the snow, brown, old", "sky"]


def embed(captions):
    """Like a language model's states, these have one channel that is far larger than the rest."""
    text = torch.zeros(len(captions), 32, 256)
    for row, caption in enumerate(captions):
        text[row] = torch.randn(32, 256, generator=torch.Generator().manual_seed(sum(caption.encode())))
    text[:, :, 7] *= 300
    text[:, 1] = 0
    return text, torch.arange(32) < torch.tensor([max(len(one), 1) for one in captions])[:, None]


def encode(tmp_path, name, **options):
    (tmp_path / "prompts.txt").write_text("\n".join(CAPTIONS))
    options |= {"text_encoder": embed, "trim_text": True, "shuffle": False}
    return wdsgen.encode(tmp_path / "prompts.txt", tmp_path / name, **options)


def members(folder):
    found = []
    for url in wdsgen.Dataset(folder).urls:
        with tarfile.open(url) as tar:
            found += [tar.extractfile(one).read() for one in tar if one.name.endswith(".text.npy")]
    return found


def batch(folder, *stages):
    [only] = wdsgen.Loader(folder, wdsgen.bucket_batch(3), wdsgen.decode(), *stages, shuffle=False)
    return only


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_batches_are_those_of_the_floats_within_a_small_error(dtype, tmp_path):
    for name, options in {"floats": {}, "packed": {"text_dtype": "int8"}}.items():
        encode(tmp_path, name, dtype=dtype, caption_variants=2, **options)
    for stages in ([], [wdsgen.pick_caption(), wdsgen.cfg_dropout(0.5, seed=1)]):
        found, expected = (batch(tmp_path / name, *stages) for name in ("packed", "floats"))
        assert found.keys() == expected.keys() and found["text"].dtype == getattr(torch, dtype)
        assert torch.equal(found["mask"], expected["mask"])
        for part, most in ((slice(None), 0.02), (slice(32, None), 0.01)):  # the small channels are kept too
            one, other = (side["text"][..., part].float() for side in (found, expected))
            assert 0 < (one - other).norm() / other.norm() < most
    sizes = [sum(map(len, members(tmp_path / name))) for name in ("packed", "floats")]
    assert sizes[0] < sizes[1] * (0.3 if dtype == "float32" else 0.56)
    assert not wdsgen.verify(tmp_path / "packed").problems


def test_numpy_and_a_plain_pipeline_read_the_records(tmp_path):
    encode(tmp_path, "set", text_dtype="int8")
    records = np.load(io.BytesIO(members(tmp_path / "set")[0]))
    text = records["values"] / 127 * records["scales"].repeat(32, axis=1)
    expected = batch(tmp_path / "set")["text"]
    np.testing.assert_allclose(text, expected[0, : len(text)], rtol=1e-5)
    samples = wdsgen.read_shards()(wdsgen.Dataset(tmp_path / "set").urls)
    [plain] = wdsgen.decode()(wdsgen.bucket_batch(3)(samples))
    assert torch.equal(plain["text"], expected)


def test_it_stays_packed_and_unchanged_through_copies_and_updates(tmp_path):
    encode(tmp_path, "set", text_dtype="int8", dtype="bfloat16")
    before = members(tmp_path / "set")
    wdsgen.convert(tmp_path / "set", tmp_path / "copy", shuffle=False)
    assert members(tmp_path / "copy") == before
    (tmp_path / "prompts.txt").write_text("\n".join([*CAPTIONS, "sea"]))
    wdsgen.update(tmp_path / "set", text_encoder=embed)
    wdsgen.compact(tmp_path / "set", shard_size="1MB")
    [new] = set(members(tmp_path / "set")) - set(before)
    assert np.load(io.BytesIO(new))["values"].shape == (3, 256)


def test_another_dtype_is_refused(tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match="int8"):
        encode(tmp_path, "set", text_dtype="int4")


def test_the_error_on_a_real_t5_is_what_the_manual_says(t5, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(CAPTIONS))
    for name, options in {"floats": {}, "packed": {"text_dtype": "int8"}}.items():
        wdsgen.encode(
            tmp_path / "prompts.txt", tmp_path / name, text_encoder=t5, trim_text=True, workers=1, **options
        )
    found, expected = (batch(tmp_path / name)["text"] for name in ("packed", "floats"))
    assert 0.003 < (found - expected).norm() / expected.norm() < 0.007
