"""The bases: the texts that go into every sample's hashes, and stand for the models and the options.

A new set's bases are made from its models' descriptions, which tell their paths and precisions too. The set
records each basis beside a key, which is a hash of only what decides the values. A later run with the same
key takes the recorded basis, so that its hashes match the stored hashes although a model has moved.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsgen.conversion.hashes import value_hash
from wdsgen.format.privacy import with_short_paths
from wdsgen.jobs.receipts import digest

_NOT_DESCRIPTION = ("fields", "images", "identity", "basis", "stride", "tiled")
"""The keys that a manifest has for a model beside its description."""
_NAMING_KEYS = ("name", "tokenizer", "model_dtype")
_VERSION_KEYS = ("callable", "revision", "tokenizer_revision", "parts", "processor")
"""An identity takes the place of these."""
_INNER_MODELS = ("latent_cell", "image_encoder", "processor")
_NAMING_OPTIONS = ("model", "vae", "text_encoder", "tokenizer", "teacher", "model_dtype")


class Earlier(NamedTuple):
    """What the destination records: a set's manifest, or the claim of an unfinished conversion."""

    models: Mapping[str, Mapping[str, Any]] = {}
    provenance: Mapping[str, Any] = {}


class Bases:
    """The bases of one conversion.

    Attributes:
        content: The basis of the samples' content hashes.
        record: What the provenance keeps as its "basis". None if no model runs.
        models: By role, the "identity" and the "basis" for the manifest. A basis is kept as [key, text].
        kept: The roles in which the earlier run had the same model, with the same options.
        deciding: The options for fingerprints, with the models' identities in place of their names.

    Args:
        options: All the stored options, with whole paths.
        placing: The names of the options that change no sample.
        models: By role, the descriptions. None if no model runs.
        formats: What else decides how a sample is stored.
    """

    def __init__(
        self,
        options: dict[str, Any],
        placing: Sequence[str],
        models: Mapping[str, dict[str, Any]] | None,
        identities: Mapping[str, str | None],
        formats: Sequence[Any],
        earlier: Earlier,
    ) -> None:
        self.models: dict[str, dict[str, Any]] = {}
        self.kept: set[str] = set()
        self.record: list[str] | None = None
        self.deciding = options
        self.earlier_options = options
        """The options with the models as a set without identities named them, for its fingerprint."""
        if models is None:
            self.content = digest(_without(options, placing), None, *formats)
            return

        self._earlier, self._dtype = earlier, options["dtype"] or ""
        for role, about in models.items():
            self._settle_role(role, about, identities[role])
        texts = {role: one["basis"][1] for role, one in self.models.items()}
        unnamed = _without(options, _NAMING_OPTIONS)
        self.deciding = unnamed | {"models": self.models}
        key = digest(_without(unnamed, placing), texts, *formats)
        recorded = earlier.provenance.get("basis")
        self._keeps_all = self.kept == models.keys()
        if self._keeps_all and not recorded:
            stored = earlier.provenance.get("options", {})
            names = {name: stored[name] for name in _NAMING_OPTIONS if name in stored}
            self.earlier_options = options | _with_whole_paths(names, options)
            models = {
                role: _with_whole_paths(description(earlier.models[role]), about)
                for role, about in models.items()
            }
        if recorded and recorded[0] == key:
            self.content = recorded[1]
        else:
            self.content = digest(_without(self.earlier_options, placing), models, *formats)
            if any(texts[role] != self._described(about) for role, about in models.items()):
                self.content = digest(self.content, texts)
        self.record = [key, self.content]

    def claim(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """What an unfinished conversion with these options records, for the run that goes on from it."""
        return {"options": options, "models": self.models, "basis": self.record}

    def comparable(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Options to compare with the earlier run's. If the models are the same, their names do not count."""
        if not (self.record and self._keeps_all):
            return dict(options)
        given = {role: "given" for role in ("model", "vae", "text_encoder", "teacher") if options.get(role)}
        return _without(options, _NAMING_OPTIONS) | given

    def _settle_role(self, role: str, about: dict[str, Any], identity: str | None) -> None:
        stored = self._earlier.models.get(role, {})
        key = digest(self._dtype, identity, _stripped(about, _NAMING_KEYS + _VERSION_KEYS))
        text = self._described(about)
        if identity and stored.get("identity"):
            is_same = stored["basis"][0] == key
        else:
            is_same = self._is_described_alike(stored, about)
        if is_same:
            self.kept.add(role)
            if "basis" in stored:
                text = stored["basis"][1]
            else:
                text = self._described(_with_whole_paths(description(stored), about))
        elif stored.get("identity") not in (None, identity):
            # The description alone may not tell this model from the earlier model.
            text = digest(text, identity)
        if is_same and not identity and stored.get("identity"):
            identity, key = stored["identity"], stored["basis"][0]
        self.models[role] = {"identity": identity, "basis": [key, text]}

    def _is_described_alike(self, stored: Mapping[str, Any], about: Mapping[str, Any]) -> bool:
        """Without identities, the revisions and options must be equal."""
        dtype = self._earlier.provenance.get("options", {}).get("dtype") or ""
        ignored = _NAMING_KEYS if about.get("revision") else ("model_dtype",)
        before, now = (with_short_paths(_stripped(one, ignored)) for one in (description(stored), about))
        return bool(dtype == self._dtype and before == now)

    def _described(self, about: Mapping[str, Any]) -> str:
        return f"{value_hash(self._dtype, about):x}"


def description(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A model's description, out of its entry in a manifest."""
    return _without(stored, _NOT_DESCRIPTION)


def _without(values: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _stripped(about: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """A description without these keys, in it or in the descriptions of its parts. Its keys are sorted."""
    stripped = dict(sorted(_without(about, keys).items()))
    for name in _INNER_MODELS:
        if isinstance(stripped.get(name), dict):
            stripped[name] = _stripped(stripped[name], keys)
    if "parts" in stripped:
        stripped["parts"] = {name: _stripped(part, keys) for name, part in stripped["parts"].items()}
    return stripped


def _with_whole_paths(stored: Any, given: Any) -> Any:
    """A stored value, in which each shortened path is replaced by the given path that it matches."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return {key: _with_whole_paths(value, given.get(key)) for key, value in stored.items()}
    return given if with_short_paths(given) == stored else stored
