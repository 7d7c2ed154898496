"""Finding a framework's object where the framework does not pass it to its dataloaders."""

import gc
from typing import Any


def live_instances(*classes: type) -> list[Any]:
    """The instances of these classes and their subclasses, except any that `gc.freeze()` has hidden.

    This takes as long as a full garbage collection, so it must not be called for every batch.
    """
    family = list(classes)
    for member in family:
        family.extend(member.__subclasses__())
    # Every instance refers to its class.
    return [found for found in gc.get_referrers(*family) if type(found) in family]
