"""Z-Image."""

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling

Z_IMAGE = Family(
    name="Z-Image",
    repository="Tongyi-MAI/Z-Image-Turbo",
    pipeline="ZImagePipeline",
    twins=("ZImageModularPipeline",),
    outputs=("text", "null_text"),
    normalise=scaling.scale_and_shift,
    ignores_padding=True,
    stores_std=False,
)
