"""Keeping a Loader's course current as its world size, its stages and its sets' versions change."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from wdsgen.loader.course import Course, Order
from wdsgen.loader.position import Position, checked
from wdsgen.loader.resume.restore import Opened, restore
from wdsgen.loader.schedule.base import Schedule, Step
from wdsgen.loader.state import checked_state
from wdsgen.loader.versions import VersionAgreement, newest_complete, newest_versions
from wdsgen.read.shared import opening_together
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.ranks import find_rank, shared_store


class Planner:
    """Holds the course, and replaces it.

    Args:
        follows: Whether each epoch starts on the sets' newest versions.

    Attributes:
        has_changed: Whether the state that was loaded last came from other settings or data, or went back to
            such a state.
    """

    def __init__(self, opened: Opened, stages: Sequence[Any], order: Order, follows: bool) -> None:
        if follows and all(opened.is_pinned):
            raise WdsgenError(
                "follow=True reads the newest version, and the Dataset names one. Leave one out."
            )
        self._opened, self._order, self.follows = opened, order, follows
        self.has_changed = False
        self._agreement = VersionAgreement(opened.is_pinned)
        self._followed: int | None = None
        """The epoch that the versions were last chosen for."""
        self._restored: tuple[dict[str, Any], Schedule] | None = None
        """The state that was loaded last, and the schedule that it was loaded for."""
        tables = list(opened.tables)
        if follows:
            tables = self._newest([table.manifest.version for table in tables])
        self._course = Course(tables, stages, order, self._world_size)

    def copy(self) -> Self:
        """A planner that can change without changing this one."""
        other = copy.copy(self)
        other._agreement = copy.copy(self._agreement)
        return other

    def for_a_sampler(self) -> Self:
        """A planner of whole epochs. Unless a rank was named, it plans for one, as a sampler will divide."""
        course, other = self.course, self.copy()
        other._course, other._restored = course.on(course.tables), None
        if self._order.rank is None and self._order.world_size is None:
            other._order = self._order._replace(rank=0, world_size=1)
        return other

    @property
    def course(self) -> Course:
        # A Loader may be built before torch.distributed is initialised, so the world is looked up each time.
        world_size = self._world_size
        if world_size > 1 and not self.follows and (tables := self._agreement.agree(self._course.tables)):
            self._opened, self._course = self._opened._replace(tables=tables), self._course.on(tables)
        if self._course.schedule.world_size != world_size:
            self._course = self._course.on(self._course.tables, world_size=world_size)
        return self._course

    def is_on(self, course: Course) -> bool:
        """Whether nothing has replaced this course."""
        return self._course is course

    def schedule(self) -> Schedule:
        return self.course.schedule

    def steps(self, epoch: int, start: int) -> tuple[Iterator[Step], Iterator[Step]]:
        """This rank's steps of an epoch from step `start` on, and those of the epoch after it."""
        rank, course = find_rank(self._order.rank, self._order.world_size)[0], self.course

        def following() -> Iterator[Step]:
            yield from course.epoch(epoch + 1).steps(rank, 0)

        return course.begin(epoch).steps(rank, start), following()

    def use_stages(self, stages: Sequence[Any]) -> None:
        """Take up any change to the Loader's stages, such as by `append`."""
        course = self.course
        if list(stages) == course.program.stages:
            return
        if list(stages[:1]) != course.program.stages[:1]:
            raise WdsgenError("A Loader's batching stage cannot be changed. Make a new Loader.")
        self._course = course.on(course.tables, stages)

    def warn_if_ranks_may_differ(self) -> None:
        if self._world_size > 1 and not self.follows:
            self._agreement.warn_if_unsettled(self.course.tables)

    def use_course(self, course: Course) -> None:
        """Take a course that was made from the current one."""
        self._course = course

    def follow(self, epoch: int) -> None:
        """At the start of an epoch: go to the newest versions, if the Loader follows its sets."""
        course = self.course
        if not self.follows or self._followed == epoch:
            return
        if self._world_size > 1 and shared_store() is None:
            raise WdsgenError(
                "With follow=True the ranks agree on each epoch's version through torch.distributed, which "
                "is not initialised. Initialise it before the first batch, or leave follow out."
            )
        tables = self._newest(newest_versions(self._opened.tables, self._world_size > 1, "follow"))
        moved = course.on(tables, sorts_blocks=False, small_blocks=None)
        self._course = moved.counting_from(course.total_steps(epoch, 0), epoch, 0)
        self._followed, self._restored = epoch, None

    @opening_together()
    def restore(self, given: Mapping[str, Any]) -> Position:
        """Go on from a saved state, and return the position. A state that is refused changes nothing."""
        state, course = checked_state(given), self.course
        newest = newest_versions(self._opened.tables, self._world_size > 1, "restore")
        course = course.on(course.tables, small_blocks=None)
        course, step = restore(course, self._opened, newest, state)
        position = checked(state["epoch"], step, course.length(state["epoch"]), restored=True)
        self._course, self._agreement = course, self._agreement.settled()
        self._restored = state, course.schedule
        own = course.state(state["epoch"], step)
        self.has_changed = "segments" in own or any(own.get(name) != value for name, value in state.items())
        self._followed = state["epoch"] if step or not course.epoch(state["epoch"]).is_plain else None
        return position

    def restore_again(self) -> Position | None:
        """If the world size or the stages have changed since a restore, do it again for those."""
        if self._restored is None or self._restored[1] is self.schedule():
            return None
        return self.restore(self._restored[0])

    @property
    def _world_size(self) -> int:
        return find_rank(self._order.rank, self._order.world_size, guess=True)[1]

    @opening_together()
    def _newest(self, versions: Sequence[int]) -> list[Any]:
        sets = zip(self._opened.tables, self._opened.is_pinned, versions, strict=True)
        return [table if is_pinned else newest_complete(table, version) for table, is_pinned, version in sets]
