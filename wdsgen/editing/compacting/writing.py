"""Writing the tars that a compaction replaces, and one index for them and the tars that stay."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from wdsgen import __version__
from wdsgen.codecs.fields import Field
from wdsgen.conversion.cutting import ChunkRun, chunk_size, cut_jobs
from wdsgen.conversion.hashes import chunk_hash
from wdsgen.conversion.index_builder import JOB_CHUNK, IndexBuilder
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.worker import RecordMaker, ShardJob, probe
from wdsgen.conversion.workspace import Workspace
from wdsgen.editing.compacting.layout import Compacted, KeptTar
from wdsgen.format.catalog import HAS, Catalog
from wdsgen.format.fragments import PLACE, SOURCE_PLACE, Fragment
from wdsgen.format.location_rows import location_dtype
from wdsgen.format.sidefiles import SideFileReader
from wdsgen.jobs.receipts import ListedShard, Receipt, digest
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import WORTH_WORKERS, Runner
from wdsgen.read.table import Table
from wdsgen.sources.sets.source import WdsgenSet, bonds, in_chunks, reading_order
from wdsgen.write.shard import MEMBER_COLUMNS, RECORD_COLUMNS, SOURCE_POSITION, TOO_MUCH_META


def write_compacted(
    source: WdsgenSet,
    layouts: Mapping[Table, Compacted],
    settings: Settings,
    workspace: Workspace,
    progress: Progress | None,
) -> tuple[dict[str, Fragment], Runner]:
    """Each split's new fragment, and the runner of the jobs. `layouts` has the source's tables, in order."""
    maker = RecordMaker(source, settings, workspace, None)
    jobs = {table: _jobs(maker, source, number, layouts[table]) for number, table in enumerate(layouts)}
    builder = IndexBuilder(workspace.root, workspace.folders, Counter())
    fragments = {}
    with Runner(maker, workspace.root, settings.placement(least_size=WORTH_WORKERS)) as runner:
        receipts = runner.run([job for own in jobs.values() for job in own], workspace.receipts, progress)
        for table, layout in layouts.items():
            own = islice(receipts, len(jobs[table]))
            kept = _kept_receipts(table, [one for one in layout.ordered if isinstance(one, KeptTar)])
            for one in layout.ordered:
                _add(builder, next(kept if isinstance(one, KeptTar) else own))
            for receipt in own:
                _add(builder, receipt)
            stacked = table.fragments[0].groups[0].layout.stacked
            stays_stacked = source.union.stays_stacked(table.name)
            fragments[table.name] = builder.fragment(table.name, stacked if stays_stacked else None)
    return fragments, runner


def _add(builder: IndexBuilder, receipt: Receipt) -> None:
    """The samples bring their positions along, so their chunks need no numbers."""
    chunks = max(int(one.rows[JOB_CHUNK].to_numpy().max()) for one in receipt.shards) + 1
    builder.add(receipt, [0] * chunks)


def _jobs(maker: RecordMaker, source: WdsgenSet, number: int, layout: Compacted) -> list[ShardJob]:
    """A job for each new tar that keeps the order, and then the jobs for the loose samples."""
    table, settings = source.union.tables[number], maker.settings
    tars = [one for one in layout.ordered if not isinstance(one, KeptTar)]
    together = bonds(table)
    parts = [in_chunks(table, one, together, settings.shard_size) for one in tars]
    chunks = source.chunks_of(number, [part for own in parts for part in own])
    runs = [ChunkRun(table.name, 1, list(islice(chunks, len(own))), keeps_order=True) for own in parts]
    if len(layout.loose):
        loose = in_chunks(table, reading_order(table, layout.loose, together), together, chunk_size(settings))
        runs += [run for run, _ in cut_jobs(list(source.chunks_of(number, loose)), settings)]
    if not runs:
        return []
    added = source.info().added_fields
    probed = probe(runs[0].chunks, None, maker).fields
    fields = list((added | {one.key: one for one in probed}).values())
    shared = __version__, fields, maker.workspace.folders
    return [
        ShardJob(run, None, fields, list(added), digest(shared, [chunk_hash("", one) for one in run.chunks]))
        for run in runs
    ]


def _kept_receipts(table: Table, tars: Sequence[KeptTar]) -> Iterator[Receipt]:
    """For each tar, the receipt that writing it would give. It reads the index alone."""
    positions = table.catalog.column("position")
    catalogs: dict[int, pa.Table] = {}
    for number, shard, rows in tars:
        fragment = table.fragments[number]
        if number not in catalogs:
            catalogs = {number: _catalog_of(table, fragment)}
        stored = catalogs[number].slice(rows.start, len(rows))
        columns = {name: stored[name] for name in stored.column_names if stored[name].null_count < len(rows)}
        located, fields = _locations_of(table, fragment, rows)
        own = positions[table.catalog.starts[number] :][rows.start : rows.stop]
        columns |= located | {"position": own, SOURCE_POSITION: own, JOB_CHUNK: np.zeros(len(rows), np.int32)}
        if not fragment.groups[0].layout.lists_metadata:
            columns[TOO_MUCH_META] = pa.repeat(True, len(rows))
        listed = ListedShard(table.name, fragment.groups[0].shards[shard], pa.table(columns))
        yield Receipt([listed], {table.name: fields})


def _catalog_of(table: Table, fragment: Fragment) -> pa.Table:
    """The fragment's current values, without the columns that tell where its rows lie."""
    catalog = Catalog(table.root, [fragment])
    left_out = (HAS, PLACE, SOURCE_PLACE)
    names = [
        one for one in catalog.names if one not in ("shard", "position") and not one.startswith(left_out)
    ]
    return pa.table({name: catalog.arrow(name) for name in names})


def _locations_of(table: Table, fragment: Fragment, rows: range) -> tuple[dict[str, np.ndarray], list[Field]]:
    """Some rows' locations as the columns that a `ShardIndex` gives, and the fields that those rows have."""
    group = fragment.groups[0]
    assert group.locations, "a fragment's first group has tars"
    dtype = location_dtype(group.layout)
    data = SideFileReader(table.root, group.locations).read(
        rows.start * dtype.itemsize, rows.stop * dtype.itemsize
    )
    stored = np.frombuffer(data, dtype)
    columns = {
        name: stored[name].copy() for name in ("offset", *RECORD_COLUMNS) if name in (dtype.names or ())
    }
    fields = []
    for i, field in enumerate(group.layout.fields):
        if stored["start"][:, i].any():
            fields.append(field)
            columns |= {f"{what}:{field.key}": stored[what][:, i].copy() for what in MEMBER_COLUMNS}
    return columns, fields
