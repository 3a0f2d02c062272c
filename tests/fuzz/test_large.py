"""Tensors past 2^31 elements, where an offset that is computed in 32 bits wraps."""

import pytest
import torch

import tilewright as tw
from tests.support.kernels import text_of

_NEEDED_BYTES = 20 * 2**30
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.xdist_group("large"),
]

ROWS, COLUMNS = 2**19 + 131, 4096
_ROW_PERIOD, _COLUMN_PERIOD = 7, 11  # neither divides a power of two, so a wrapped offset finds other values


@pytest.fixture(scope="module")
def parts(device):
    """A column and a row of small integers. The matrix is their sum, so each result follows from them."""
    if torch.cuda.get_device_properties(device).total_memory < _NEEDED_BYTES:
        pytest.skip("needs a larger GPU")
    column = torch.arange(ROWS, device=device)[:, None] % _ROW_PERIOD
    yield column.half(), (torch.arange(COLUMNS, device=device)[None] % _COLUMN_PERIOD).half()
    torch.cuda.empty_cache()


@pytest.fixture
def matrix(parts):
    return parts[0] + parts[1]


def call(body, *args):
    return tw.compile(text_of(body, *args))(*args)


def assert_equal(got, want):
    """In pieces, to spare memory."""
    assert got.shape == want.shape
    assert all(map(torch.equal, got.chunk(16), want.chunk(16)))


def test_elementwise(matrix, parts):
    assert_equal(call(lambda x, row: x - row, matrix, parts[1]), parts[0].expand(ROWS, COLUMNS))


def test_one_long_dimension(matrix):
    assert_equal(call(lambda x: -x, matrix.view(-1)).neg_(), matrix.view(-1))


def test_row_reduction(matrix, parts):
    column, row = (part.float() for part in parts)
    assert_equal(call(lambda x: x.to("f32").sum(1), matrix), column * COLUMNS + row.sum())


def test_column_reduction(matrix, parts):
    column, row = (part.float() for part in parts)
    assert_equal(call(lambda x: x.to("f32").sum(0), matrix), row * ROWS + column.sum())


def test_reduction_of_one_long_dimension(matrix):
    matrix[-1, -2] = 99
    assert call(lambda x: x.max(0), matrix.view(-1)).item() == 99


def test_transposed_result(matrix):
    assert_equal(call(lambda x: x.transpose(), matrix), matrix.T)


def test_transposed_argument(matrix, parts):
    assert_equal(call(lambda x, row: x - row, matrix.T, parts[1].T), parts[0].T.expand(COLUMNS, ROWS))


def test_few_elements_far_apart(matrix):
    view = matrix[::130, :5]
    assert_equal(call(lambda x: -x, view), -view)


def test_gather(matrix):
    columns = torch.arange(ROWS, device=matrix.device)[:, None] * 37 % COLUMNS
    assert_equal(call(lambda x, columns: x.gather(columns), matrix, columns), matrix.gather(1, columns))


def test_matmul_of_a_large_operand(matrix):
    picker = torch.eye(64, dtype=matrix.dtype, device=matrix.device)
    picker = torch.nn.functional.pad(picker, (0, 0, COLUMNS - 64, 0))
    assert_equal(call(lambda x, y: x @ y, matrix, picker), matrix[:, -64:])


def test_matmul_with_a_large_result(matrix, parts):
    column, row = parts
    left = torch.nn.functional.pad(torch.cat([column, torch.ones_like(column)], 1), (0, 30))
    right = torch.nn.functional.pad(torch.cat([torch.ones_like(row), row]), (0, 0, 0, 30))
    assert_equal(call(lambda x, y: x @ y, left, right), matrix)
