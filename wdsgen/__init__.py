"""Convert training data for image and video generators to WebDataset tars, and stream it as ready batches.

Each public name is imported when it is first used, so that commands start without torch. These arguments mean
the same in every call that takes them, unless it says otherwise.

Args:
    url, dest: A set's folder, or its fsspec URL such as "s3://bucket/set".
    src, kind: A source's file, folder or pattern, or several; and its layout, which by default is recognised.
    storage_options: Keyword arguments for the URL's fsspec package, such as {"endpoint_url": ...}.
    split: The name of a split, such as "train" or "val".
    seed: Seeds the call's own random draws.
    shard_size: About how large a shard is: bytes, or text such as "256MB". MB is 10⁶ bytes, and MiB 2²⁰.
    max_pixels, max_array_size: The largest image and the largest field of one sample to accept.
    workers: How many processes to use. By default, one for each core.
    ray: The address of a Ray cluster to run on.
    progress: A function that is called now and then with the work done and the total work.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

__all__ = [
    "Dataset",
    "Loader",
    "Mixture",
    "WdsgenError",
    "WdsgenWarning",
    "Writer",
    "add",
    "apply_cfg_dropout",
    "aspect_buckets",
    "bucket_batch",
    "caption",
    "cfg_dropout",
    "compact",
    "convert",
    "decode",
    "denormalize",
    "dupes",
    "edit",
    "encode",
    "encode_text",
    "export",
    "group_by_prompt",
    "history",
    "index",
    "inspect",
    "k_repeat",
    "ls",
    "map_batch",
    "merge",
    "normalize_scores",
    "pack_batch",
    "pick_caption",
    "read_shards",
    "recipes",
    "remove",
    "revert",
    "rewrite_captions",
    "sample_latents",
    "shuffle_tags",
    "tokenize",
    "update",
    "verify",
]

if TYPE_CHECKING:
    from wdsgen import recipes
    from wdsgen.conversion.convert import convert
    from wdsgen.conversion.index.command import index
    from wdsgen.editing.add.command import add
    from wdsgen.editing.captioning.command import caption
    from wdsgen.editing.compacting.command import compact
    from wdsgen.editing.edit import edit
    from wdsgen.editing.merge import merge
    from wdsgen.editing.remove import remove
    from wdsgen.editing.revert import revert
    from wdsgen.encoding.encode import encode
    from wdsgen.encoding.live.stage import encode_text
    from wdsgen.encoding.update import update
    from wdsgen.exporting.command import export
    from wdsgen.inspecting.contents import inspect
    from wdsgen.inspecting.duplicates import dupes
    from wdsgen.inspecting.samples import ls
    from wdsgen.inspecting.versions import history
    from wdsgen.loader.loader import Loader
    from wdsgen.loader.mixture import Mixture
    from wdsgen.read.dataset import Dataset
    from wdsgen.read.verify import verify
    from wdsgen.runtime.errors import WdsgenError, WdsgenWarning
    from wdsgen.stages.batching.aspect_buckets import aspect_buckets
    from wdsgen.stages.batching.bucket_batch import bucket_batch
    from wdsgen.stages.batching.group_by_prompt import group_by_prompt
    from wdsgen.stages.batching.k_repeat import k_repeat
    from wdsgen.stages.batching.pack_batch import pack_batch
    from wdsgen.stages.captions.apply_cfg_dropout import apply_cfg_dropout
    from wdsgen.stages.captions.cfg_dropout import cfg_dropout
    from wdsgen.stages.captions.pick_caption import pick_caption
    from wdsgen.stages.captions.rewrite_captions import rewrite_captions
    from wdsgen.stages.captions.shuffle_tags import shuffle_tags
    from wdsgen.stages.captions.tokenize import tokenize
    from wdsgen.stages.decode.stage import decode
    from wdsgen.stages.map_batch import map_batch
    from wdsgen.stages.normalize_scores import denormalize, normalize_scores
    from wdsgen.stages.sample_latents import sample_latents
    from wdsgen.stages.stream.read_shards import read_shards
    from wdsgen.write.writer import Writer
else:
    _MODULES = {
        "Dataset": "read.dataset",
        "Loader": "loader.loader",
        "Mixture": "loader.mixture",
        "WdsgenError": "runtime.errors",
        "WdsgenWarning": "runtime.errors",
        "Writer": "write.writer",
        "add": "editing.add.command",
        "apply_cfg_dropout": "stages.captions.apply_cfg_dropout",
        "aspect_buckets": "stages.batching.aspect_buckets",
        "bucket_batch": "stages.batching.bucket_batch",
        "caption": "editing.captioning.command",
        "cfg_dropout": "stages.captions.cfg_dropout",
        "compact": "editing.compacting.command",
        "convert": "conversion.convert",
        "decode": "stages.decode.stage",
        "denormalize": "stages.normalize_scores",
        "dupes": "inspecting.duplicates",
        "edit": "editing.edit",
        "encode": "encoding.encode",
        "encode_text": "encoding.live.stage",
        "export": "exporting.command",
        "group_by_prompt": "stages.batching.group_by_prompt",
        "history": "inspecting.versions",
        "index": "conversion.index.command",
        "inspect": "inspecting.contents",
        "k_repeat": "stages.batching.k_repeat",
        "ls": "inspecting.samples",
        "map_batch": "stages.map_batch",
        "merge": "editing.merge",
        "normalize_scores": "stages.normalize_scores",
        "pack_batch": "stages.batching.pack_batch",
        "pick_caption": "stages.captions.pick_caption",
        "read_shards": "stages.stream.read_shards",
        "remove": "editing.remove",
        "revert": "editing.revert",
        "rewrite_captions": "stages.captions.rewrite_captions",
        "sample_latents": "stages.sample_latents",
        "shuffle_tags": "stages.captions.shuffle_tags",
        "tokenize": "stages.captions.tokenize",
        "update": "encoding.update",
        "verify": "read.verify",
    }

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'wdsgen' has no attribute {name!r}")
        if name == "recipes":
            return import_module("wdsgen.recipes")
        module = import_module(f"wdsgen.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
