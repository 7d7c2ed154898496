import pytest

from wdsgen.sources.splits import splits_of


@pytest.mark.parametrize(
    "expected",
    [
        {"Train/0.tar": "train", "data/validation/test-0.tar": "val", "more/0.tar": None},
        {"data/train-00000-of-00001.parquet": "train", "data/test-00000-of-00001.parquet": "test"},
        {"cc3m-train-0000.tar": "train", "cc3m_valid.tar.gz": "val"},
        {"test-0.tar": None, "test-1.tar": None},
        {"photos.tar": None, "blood_test.tar": None},
        {"train_station_0.tar": None, "test_tube_0.tar": None, "contest1.tar": None},
    ],
)
def test_names_tell_splits_only_where_they_leave_no_doubt(expected):
    assert splits_of(expected) == expected
