"""The weights that accelerate has taken out of a module, leaving tensors without values in their place."""

from typing import Any


def accelerate_hooks(module: Any) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return list(getattr(hook, "hooks", [hook])) if hook else []


def offloaded_weight(model: Any, name: str) -> Any:
    """The values of the weight with this dotted name, from RAM or disk. None if no hook has them."""
    steps = name.split(".")
    for depth in reversed(range(len(steps))):
        for hook in accelerate_hooks(model.get_submodule(".".join(steps[:depth]))):
            if getattr(hook, "offload", False) and hook.weights_map is not None:
                return hook.weights_map[".".join(steps[depth:])]
    return None
