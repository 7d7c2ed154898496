"""The names that people give to splits, columns and files. Every source takes them from here."""

SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "trainval", "traindata"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tests", "testset", "testdata", "holdout", "heldout"), "test"),
}
"""The split that each word stands for."""

# The preferred name comes first. Letter case, spaces, dashes and underscores do not count.
IMAGE_COLUMNS = (
    *("file_name", "image", "image_path", "image_file", "image_file_name", "image_name", "file_path"),
    *("img", "img_path", "file", "path", "jpg", "png", "webp"),
    *("edited_image", "edited_image_file_name", "target_image", "target_image_file_name", "target"),
    "target_img",
    *("video", "video_path", "video_file_name", "video_file", "media_path"),
)
CAPTION_COLUMNS = ("caption", "prompt", "text", "captions")
OTHER_CAPTION_COLUMNS = ("edit_prompt", "instruction", "cap")
"""The caption columns of InstructPix2Pix, MagicBrush and FastVideo, for a table without the usual columns."""
LABEL_COLUMNS = ("class_label", "label")
MASK_COLUMN = "mask_path"
SPLIT_COLUMN = "split"

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif"),
    *(".jp2", ".ppm", ".pgm", ".heic", ".heif", ".hif", ".jxl"),
)
UNREADABLE_IMAGE_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"),
    *(".psd", ".xcf", ".svg", ".eps", ".exr", ".hdr", ".tga", ".dds", ".dcm"),
)
OTHER_VIDEO_SUFFIXES = (
    *(
        ".avi",
        ".divx",
        ".mpg",
        ".mpeg",
        ".m2v",
        ".vob",
        ".ts",
        ".mts",
        ".m2ts",
        ".m2t",
        ".wmv",
        ".asf",
        ".flv",
    ),
    *(".f4v", ".3gp", ".3g2", ".ogv", ".mxf", ".dv", ".ivf", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
)
"""Videos that are stored under another suffix, which follows from their content."""
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", *OTHER_VIDEO_SUFFIXES)
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
CAPTION_SUFFIXES = (".txt", ".caption")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
TENSOR_SUFFIXES = (".pt", ".pth", ".safetensors")
TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")

IMAGE_FOLDERS = frozenset(
    ("images", "image", "img", "imgs", "jpegimages", "photos", "pictures", "target", "targets")
) | {"videos", "video", "clips"}
"""Names of folders that hold the pictures or videos, and say nothing about their class."""
CAPTION_FOLDERS = frozenset(("captions", "caption", "texts", "text", "txt", "prompts", "metas"))

MASK_WORDS = frozenset(("mask", "masks", "masklabel", "matte"))
CONTROL_WORDS = frozenset(
    (
        *("control", "controls", "condlabel", "cond", "conditioning", "conditioning_images", "controlnet"),
        *("depth", "canny", "pose", "openpose", "lineart", "seg", "segmentation", "annotations", "source"),
    )
)
SOURCE_WORDS = frozenset(
    (
        *("sources", "src", "input", "inputs", "before", "original", "originals", "start", "condition"),
        *("conditions", "ref", "refs", "reference", "references"),
    )
)
TARGET_WORDS = frozenset(("target", "targets", "output", "outputs", "after", "edited", "result", "end"))
"""Words in folder names that suggest an edit's result, as `SOURCE_WORDS` suggest its source. For warnings."""
