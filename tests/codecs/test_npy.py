import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from wdsgen import WdsgenError
from wdsgen.codecs.tensor import npy

shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
dtypes = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
)
arrays = hnp.arrays(dtypes, shapes)
EVERY_16_BITS = np.arange(2**16, dtype=np.uint16)


def saved(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def claiming(shape, descr="<f4"):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": descr, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def assert_same(found, expected):
    assert (found.shape, found.dtype.name) == (expected.shape, expected.dtype.name)
    np.testing.assert_array_equal(found, expected)


@given(arrays, st.booleans())
def test_numpy_reads_what_we_write(array, transposed):
    array = array.T if transposed else array
    data = npy.to_bytes(npy.to_array(array))
    assert_same(np.load(io.BytesIO(data), allow_pickle=False), array)
    assert (len(data) - array.nbytes) % 64 == 0


@given(arrays, st.booleans(), st.sampled_from([(1, 0), (2, 0), (3, 0)]))
def test_we_read_what_numpy_writes(array, transposed, version):
    array = array.T if transposed else array
    found = npy.to_array(saved(array, version))
    assert_same(found, array)
    assert found.dtype.isnative


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int64", "uint8", "bool"])
def test_tensors_come_back_in_their_dtype_whatever_their_strides(dtype):
    whole = (torch.arange(24).reshape(2, 3, 4) % 5).to(getattr(torch, dtype))
    whole.requires_grad_(whole.is_floating_point())
    for tensor in (
        whole,
        whole.permute(2, 0, 1),
        whole[:, ::2, 1:],
        whole[1, 2, 3],
        whole[:1].expand(5, 3, 4),
    ):
        back = npy.to_tensor(npy.from_bytes(npy.to_bytes(npy.to_array(tensor))))
        assert back.dtype == tensor.dtype
        assert torch.equal(back, tensor)


def test_every_bfloat16_is_exact_and_describes_itself_to_numpy():
    tensor = torch.from_numpy(EVERY_16_BITS.view(np.int16)).view(torch.bfloat16)
    data = npy.to_bytes(npy.to_array(tensor))
    np.testing.assert_array_equal(np.load(io.BytesIO(data))["bfloat16"], EVERY_16_BITS)
    assert torch.equal(npy.to_tensor(npy.from_bytes(data)).view(torch.int16), tensor.view(torch.int16))
    np.testing.assert_array_equal(npy.widen(npy.from_bytes(data)), tensor.float().numpy())


@pytest.mark.parametrize("source", npy.FLOAT_NAMES)
@pytest.mark.parametrize("target", npy.FLOAT_NAMES)
def test_casts_round_as_torch_does(source, target):
    ties = EVERY_16_BITS.astype(np.uint32) << 16 | 0x8000
    values = torch.from_numpy(np.concatenate([ties - 1, ties, ties + 1]).view(np.float32))
    values = values.to(getattr(torch, source))
    values = values[values.isfinite()]
    for tensor in (values, values[20_000]):
        cast = npy.to_tensor(npy.cast(npy.to_array(tensor), target))
        assert cast.dtype == getattr(torch, target)
        assert torch.equal(cast, tensor.to(cast.dtype))


@pytest.mark.parametrize("name", npy.FLOAT_NAMES)
def test_values_that_are_not_finite_are_counted(name):
    dtype = getattr(torch, name)

    def fault(*values):
        return npy.non_finite(npy.to_array(torch.tensor(values, dtype=dtype)))

    assert fault(torch.finfo(dtype).max, torch.finfo(dtype).min, -0.0) is None
    assert fault(1, -np.inf) == "1 infinite value"
    assert fault(np.nan, np.inf, -np.nan, 0) == "2 NaN and 1 infinite values"
    assert npy.non_finite(npy.to_array(torch.tensor(-np.inf, dtype=dtype))) == "1 infinite value"
    turned = torch.tensor([[0, np.nan, 1], [2, 3, 4]], dtype=dtype).T
    assert npy.non_finite(npy.to_array(turned)) == "1 NaN value"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (saved(np.array([{"a": 1}], object)), "nothing is unpickled"),
        (saved(np.zeros(4))[:-1], r"claims shape \(4,\)"),
        (saved(np.zeros(4)) + b"\0", r"claims shape \(4,\)"),
        (saved(np.zeros(4))[:40], "cut or too long"),
        (claiming((10**6, 10**6)), "4,000,000,000,128 bytes"),
        (claiming((0, 2**39, 2**39)), "impossible shape"),
        (claiming((-1,)), "damaged"),
        (b"PK\3\4 an npz archive", r"not in \.npy format"),
        (["a", "b"], "only numbers"),
        ([[1, 2], [3]], "not a rectangular array"),
        (torch.eye(2).to_sparse(), "cannot be stored"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_plain_array_is_refused(value, message):
    with pytest.raises(WdsgenError, match=message):
        npy.to_array(value)
