import pytest
import torch

from tests.stages.helpers import in_a_loader, randn, write
from wdsgen import WdsgenError, bucket_batch, decode, sample_latents

MEAN, STD = randn(0, 2, 16, 16), randn(1, 2, 16, 16).abs() + 0.5
SCALE, SHIFT = torch.tensor([0.5, 2.0]), torch.tensor([1.0, -3.0])


def test_latents_are_the_mean_plus_fresh_normal_noise_then_shifted_and_scaled(run, tmp_path):
    dataset = write(tmp_path, [{"latents.npy": MEAN, "latents_std.npy": STD}] * 16)
    pipeline = run(dataset, bucket_batch(4), decode(), sample_latents(scale=SCALE, shift=SHIFT))
    batches = [*pipeline, *pipeline]
    assert not any("latents_std" in batch for batch in batches)
    latents = torch.cat([batch["latents"] for batch in batches])
    noise = ((latents / SCALE[:, None, None] + SHIFT[:, None, None] - MEAN) / STD).flatten(1)
    assert noise.mean().abs() < 0.03 and (noise.std() - 1).abs() < 0.03
    assert ((noise.abs() < 1).float().mean() - 0.6827).abs() < 0.02
    assert (noise.corrcoef() - torch.eye(32)).abs().max() < 0.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_latents_without_a_std_are_shifted_and_scaled_in_their_own_dtype(run, tmp_path, dtype):
    dataset = write(tmp_path, [{"latents.npy": MEAN.to(dtype)}])
    (batch,) = run(dataset, bucket_batch(1), decode(), sample_latents(scale=0.18215, shift=0.25))
    torch.testing.assert_close(batch["latents"][0], ((MEAN.to(dtype).double() - 0.25) * 0.18215).to(dtype))


def test_a_loader_takes_the_sets_factors_unless_given_others(tmp_path):
    dataset = write(tmp_path, [{"latents.npy": MEAN}], latent_scale=SCALE, latent_shift=0.5)
    for stage, scale in ((sample_latents(), SCALE[:, None, None]), (sample_latents(scale=1), 1)):
        (batch,) = in_a_loader(dataset, bucket_batch(1), decode(), stage)
        torch.testing.assert_close(batch["latents"][0], (MEAN - 0.5) * scale)


def test_asking_for_latents_brings_their_std(everything):
    batch = next(iter(in_a_loader(everything, bucket_batch(1), decode(fields=["latents"]))))
    assert "latents_std" in batch and "caption" not in batch


@pytest.mark.parametrize("scale", [[1, 2, 3], float("nan"), "0.18"])
def test_a_scale_that_does_not_fit_is_refused(run, tmp_path, scale):
    with pytest.raises(WdsgenError, match="scale"):
        list(
            run(
                write(tmp_path, [{"latents.npy": MEAN}]),
                bucket_batch(1),
                decode(),
                sample_latents(scale=scale),
            )
        )
