"""The pipeline that `--model` names, with the files that are given beside it."""

from typing import Any

from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.families.names import repositories_named, short_name
from wdsgen.encoding.models.files.checkpoints import listed
from wdsgen.encoding.models.files.matching import Slot, match_encoders, match_vae
from wdsgen.encoding.models.files.sections import is_file, sections_of
from wdsgen.encoding.models.files.single_file import MisfitError
from wdsgen.encoding.models.pipeline import AbsentPipeline, Pipeline
from wdsgen.encoding.models.pretrained import Pretrained, config_of, is_name
from wdsgen.runtime.errors import WdsgenError


def open_pipeline(model: Any, vae: Any = None, text_encoder: Any = None) -> tuple[Pipeline, Any]:
    """The pipeline with these text encoders in place of its own, and `vae`, as a part if it is a file.

    Of a family's sizes, a short name means the first that the files fit.
    """
    encoders = [] if isinstance(text_encoder, Absent) else listed(text_encoder)
    if not all(map(is_name, encoders)):
        raise WdsgenError(
            "Beside --model, a text encoder is a file, a folder or a hub name. Leave out --text-encoder, "
            "and put a loaded model into the pipeline."
        )
    for flag, name in [("--vae", vae), *(("--text-encoder", one) for one in encoders)]:
        if is_file(name):
            sections_of(flag, name)  # a faulty file shows before the hub is asked
    if isinstance(model, Absent):
        if encoders or is_file(vae):
            raise WdsgenError("The set's pipeline, which has the configs, is not at hand. Give --model too.")
        return AbsentPipeline(model), vae
    if not (named := repositories_named(model)):
        return _with_files(model if isinstance(model, Pipeline) else Pipeline(model), vae, encoders)
    family, repositories = named
    is_settled = len(repositories) == 1 or family.repository or (encoders and family.text_tells_variant)
    if not is_settled:
        sizes = " or ".join(f"{short_name(family)}-{variant}" for variant in family.variants)
        raise WdsgenError(
            f"--model {model} does not say which model. Give {sizes or 'its folder or hub name'}."
        )
    faults: list[WdsgenError] = []
    for repository in dict.fromkeys(repositories):
        try:
            return _with_files(_from_hub(model, repository), vae, encoders)
        except WdsgenError as error:
            if not isinstance(error, MisfitError) and repository == family.repository:
                raise  # another size would be a guess
            faults.append(error)
    misfits = [fault for fault in faults if isinstance(fault, MisfitError)]
    nearest = max(misfits, key=lambda fault: fault.share, default=faults[0])
    unseen = [
        f"Another size could not be tried: {fault}" for fault in faults if fault not in (*misfits, nearest)
    ]
    raise WdsgenError(" ".join([str(nearest), *unseen[:1]]))


def _from_hub(name: str, repository: str) -> Pipeline:
    try:
        return Pipeline(repository)
    except WdsgenError as error:
        raise WdsgenError(
            f"--model {name} takes its configs and tokenizers from {repository}. {error} Or give --model a "
            f"folder that has them, as made by: hf download {repository} --exclude '*.safetensors' "
            "--local-dir FOLDER"
        ) from None


def _with_files(pipeline: Pipeline, vae: Any, encoders: list[Any]) -> tuple[Pipeline, Any]:
    family = pipeline.family
    if is_file(vae):
        own = pipeline.part("vae")
        named = {} if isinstance(own, Pretrained) else {"_class_name": type(own).__name__}
        vae = match_vae(vae, family, config_of(own) | named)
    if encoders:
        parts = {name: pipeline.part(name) for name in family.encoders if name.startswith("text_encoder")}
        if not all(isinstance(part, Pretrained) for part in parts.values()):
            raise WdsgenError(
                "A loaded pipeline runs its own text encoders. Leave out --text-encoder, "
                "or give --model by name."
            )
        slots = {name: Slot(pipeline.class_of(name), part.config) for name, part in parts.items()}
        pipeline = pipeline.with_parts(match_encoders(encoders, family, slots))
    return pipeline, vae
