"""Changing a set in a bucket."""

import torch

import wdsgen
from tests.editing.sets import column, keys, make, number_in
from tests.storage.helpers import BUCKETS, on, tars


@on(*BUCKETS)
def test_every_change_works_in_a_bucket(remote):
    url, options = f"{remote.url}/set", {"storage_options": remote.options}
    make(f"{remote.url}/a", range(4), **options)
    make(f"{remote.url}/b", range(4, 8), **options)
    wdsgen.merge([f"{remote.url}/a", f"{remote.url}/b"], url, workers=1, **options)
    make(url, [8], append=True, **options)
    wdsgen.add(url, lambda batch: {"depth": batch["latents"] + 1, "number": number_in(batch)}, **options)
    wdsgen.add(url, remote.put("scores.csv", b"key,hps\nk008,3\n"), **options)
    wdsgen.remove(url, where="number < 2", **options)
    wdsgen.compact(url, workers=1, **options)
    assert len(keys(url, version=3, **options)) == 9
    report = wdsgen.compact(url, prune=True, **options)

    assert keys(url, **options) == [f"k00{i}" for i in range(2, 9)] and column(url, "hps", **options) == {
        "k008": 3
    }
    assert all(torch.equal(one["depth"], one["latents"] + 1) for one in wdsgen.Dataset(url, **options))
    assert sum(map(len, tars(remote.contents()).values())) == report.size
    assert not wdsgen.verify(url, **options).problems


@on(*BUCKETS)
def test_an_update_from_a_bucket_to_a_bucket_takes_in_the_difference(remote):
    def update():
        return wdsgen.convert(
            f"{remote.url}/src", f"{remote.url}/set", update=True, workers=1, storage_options=remote.options
        )

    remote.put("src/train.txt", b"a cat\na dog\nan owl\n")
    update()
    remote.put("src/train.txt", b"a cat\na big dog\nan owl\na bee\n")
    assert update().changes == {"added": 2, "replaced": 0, "removed": 1, "unchanged": 2}
    found = column(f"{remote.url}/set", "caption", storage_options=remote.options)
    assert sorted(found.values()) == ["a bee", "a big dog", "a cat", "an owl"]
