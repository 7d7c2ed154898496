"""The list of all families, and finding the family of a pipeline."""

from wdsgen.encoding.models.families.anima import ANIMA
from wdsgen.encoding.models.families.chroma import CHROMA
from wdsgen.encoding.models.families.ernie_image import ERNIE_IMAGE
from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.families.flux import FLUX, FLUX_KONTEXT
from wdsgen.encoding.models.families.flux2 import FLUX2, FLUX2_KLEIN
from wdsgen.encoding.models.families.flux3 import FLUX3
from wdsgen.encoding.models.families.hunyuan_video import HUNYUAN_VIDEO
from wdsgen.encoding.models.families.ideogram4 import IDEOGRAM4
from wdsgen.encoding.models.families.krea2 import KREA2
from wdsgen.encoding.models.families.ltx2 import LTX2
from wdsgen.encoding.models.families.ltx_video import LTX_VIDEO
from wdsgen.encoding.models.families.lumina import LUMINA2
from wdsgen.encoding.models.families.minimax_h3 import MINIMAX_H3
from wdsgen.encoding.models.families.pixart import PIXART_SIGMA
from wdsgen.encoding.models.families.qwen_image import QWEN_IMAGE, QWEN_IMAGE_EDIT, QWEN_IMAGE_EDIT_PLUS
from wdsgen.encoding.models.families.qwen_image21 import QWEN_IMAGE_21
from wdsgen.encoding.models.families.sana import SANA
from wdsgen.encoding.models.families.sd3 import SD3
from wdsgen.encoding.models.families.sdxl import SDXL
from wdsgen.encoding.models.families.stable_diffusion import STABLE_DIFFUSION
from wdsgen.encoding.models.families.wan import WAN, WAN_IMAGE_TO_VIDEO
from wdsgen.encoding.models.families.z_image import Z_IMAGE

FAMILIES = (
    STABLE_DIFFUSION,
    SDXL,
    SD3,
    FLUX,
    FLUX_KONTEXT,
    FLUX2,
    FLUX2_KLEIN,
    FLUX3,
    CHROMA,
    QWEN_IMAGE,
    QWEN_IMAGE_EDIT,
    QWEN_IMAGE_EDIT_PLUS,
    QWEN_IMAGE_21,
    KREA2,
    ANIMA,
    ERNIE_IMAGE,
    IDEOGRAM4,
    SANA,
    PIXART_SIGMA,
    Z_IMAGE,
    LUMINA2,
    WAN,
    WAN_IMAGE_TO_VIDEO,
    HUNYUAN_VIDEO,
    LTX_VIDEO,
    LTX2,
    MINIMAX_H3,
)


def family_of(class_name: object) -> Family | None:
    """The family of a pipeline class. None for any other class, even a subclass or an inpainting variant."""
    return next((family for family in FAMILIES if class_name in (family.pipeline, *family.twins)), None)


def family_named(name: object) -> Family | None:
    """The family that a set records under this name."""
    return next((family for family in FAMILIES if family.name == name), None)
