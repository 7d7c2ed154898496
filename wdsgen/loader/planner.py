"""Which batches a Loader gives: its sets at their versions, its stages, and the schedule that follows."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from wdsgen.loader.mixture import Mixture
from wdsgen.loader.position import Position, has_sorted_blocks, restored, saved_versions
from wdsgen.loader.program import Program
from wdsgen.loader.schedule.base import Schedule, Step
from wdsgen.loader.schedule.buckets import BucketSchedule
from wdsgen.loader.schedule.items import Items
from wdsgen.loader.schedule.packs import PackSchedule
from wdsgen.loader.versions import VersionAgreement, at_version
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.ranks import find_rank


class Order(NamedTuple):
    """The Loader's arguments that decide the order of its batches, apart from its sets and stages."""

    seed: int
    shuffle: bool | str
    mixture: Mixture | None
    rank: int | None
    world_size: int | None


class Planner:
    """Keeps the schedule current when the world size, the stages or a set's version changes.

    Attributes:
        tables: Each set, at the version that is being read.
        sets: The samples of each set, sorted into buckets.
        program: The stages, bound to those sets.
    """

    tables: Sequence[Table]
    sets: list[Items]
    program: Program
    _schedule: Schedule | None

    def __init__(
        self, tables: Sequence[Table], stages: Sequence[Any], order: Order, agreement: VersionAgreement
    ) -> None:
        self._order, self._agreement, self._sorts_blocks = order, agreement, False
        self._open(tables, stages)

    def copy(self) -> Self:
        """A planner that can change without changing this one."""
        other = copy.copy(self)
        other._agreement = copy.copy(self._agreement)
        return other

    def schedule(self) -> Schedule:
        # A Loader may be built before torch.distributed is initialised, so the world is looked up each time.
        order = self._order
        world_size = find_rank(order.rank, order.world_size, guess=True)[1]
        if world_size > 1 and (tables := self._agreement.agree(self.tables)):
            self._open(tables, self.program.stages)
        if self._schedule is None or self._schedule.world_size != world_size:
            kind = PackSchedule if self.program.batching.patch else BucketSchedule
            self._schedule = kind(
                self.sets,
                order.mixture,
                self.program.batching,
                world_size=world_size,
                seed=order.seed,
                shuffle=order.shuffle,
                sorts_blocks=self._sorts_blocks,
            )
            for table in self.tables:
                table.expect(self._schedule.access)
        return self._schedule

    def steps(self, epoch: int, start: int) -> Iterator[Step]:
        """This rank's steps of an epoch, from step `start` on."""
        rank, _ = find_rank(self._order.rank, self._order.world_size)
        return self.schedule().steps(rank, epoch, start)

    def use_stages(self, stages: Sequence[Any]) -> None:
        """Take up any change to the Loader's stages, such as by `append`."""
        if list(stages) == self.program.stages:
            return
        if list(stages[:1]) != self.program.stages[:1]:
            raise WdsgenError("A Loader's batching stage cannot be changed. Make a new Loader.")
        program = Program(stages, self.tables)
        if program.wanted == self.program.wanted:
            self.program = program
        else:
            self._open(self.tables, stages)

    def warn_if_ranks_may_differ(self) -> None:
        if self.schedule().world_size > 1:
            self._agreement.warn_if_unsettled(self.tables)

    def identity(self) -> dict[str, Any]:
        """All of a saved state but its position."""
        identity, versions = self.schedule().identity(), self._versions
        return identity | {"version": versions if self._order.mixture else versions[0]}

    def restore(self, state: Mapping[str, Any]) -> Position:
        """Go back to the plan and the versions of a saved state, and return its position.

        A state that is refused changes nothing.
        """
        target, position = self._in_block_order_of(state)._restored(state)
        self.tables, self.sets, self.program = target.tables, target.sets, target.program
        self._sorts_blocks, self._schedule = target._sorts_blocks, target._schedule
        self._agreement = self._agreement.settled()
        return position

    @property
    def _versions(self) -> list[int]:
        return [table.manifest.version for table in self.tables]

    def _open(self, tables: Sequence[Table], stages: Sequence[Any]) -> None:
        """Bind the stages to these sets, and sort their samples into buckets."""
        program = Program(stages, tables)
        in_order = not self._order.shuffle
        self.sets = [Items(table, program.batching, program.wanted, in_order) for table in tables]
        self.tables, self.program, self._schedule = tables, program, None

    def _position_in(self, state: Mapping[str, Any]) -> Position:
        schedule = self.schedule()
        return restored(state, schedule.identity(), len(schedule))

    def _restored(self, state: Mapping[str, Any]) -> tuple[Self, Position]:
        """A planner at the state's versions, and the state's position in its schedule."""
        data = self.schedule().identity()["data"]
        versions = saved_versions(state, len(self.tables))
        if versions and versions != self._versions:
            try:
                other = self._at_versions(versions)
                return other, other._position_in(state)
            except WdsgenError:
                # A copy of a set may have the same samples under another version number.
                if state.get("data") != data:
                    raise
        return self, self._position_in(state)

    def _in_block_order_of(self, state: Any) -> Self:
        """A huge set's blocks have two orders, sorted and computed. A state keeps its saved order."""
        sorts_blocks = has_sorted_blocks(state)
        if self._order.mixture or sorts_blocks == has_sorted_blocks(self.schedule().identity()):
            return self
        other = self.copy()
        other._sorts_blocks, other._schedule = sorts_blocks, None
        return other

    def _at_versions(self, versions: Sequence[int]) -> Self:
        other = self.copy()
        tables = [at_version(table, number) for table, number in zip(self.tables, versions, strict=True)]
        other._open(tables, self.program.stages)
        return other
