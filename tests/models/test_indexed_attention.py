import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmtlab.models.ops.indexed_attention import IndexedAttention, KeyValueTable


@pytest.mark.parametrize("copies_rows", [False, True])  # as on a GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(seed=st.integers(0, 999), length=st.integers(1, 9), head_count=st.sampled_from([1, 3]))
def test_attention_equals_the_equation(copies_rows, dtype, seed, length, head_count):
    torch.manual_seed(seed)
    queries, table = torch.randn(5, head_count, 4).to(dtype), torch.randn(9, 8 * head_count)
    table, indices = (
        KeyValueTable().append_rows(table.to(dtype)),
        torch.rand(5, 9).argsort()[:, :length],
    )
    bias = torch.zeros(5, length, dtype=dtype)
    bias[0, 1:] = -torch.inf
    attention = IndexedAttention(indices, bias, head_count)
    if copies_rows:
        attention._attend_in_place = attention._attend_to_copies
    contexts = attention.attend(queries.flatten(1), table)
    keys, values = table.double()[indices].view(5, length, 2, head_count, 4).unbind(2)
    scores = torch.einsum("qhd,qthd->qht", queries.double(), keys) / 2 + bias[:, None]
    expected = torch.einsum("qht,qthd->qhd", scores.softmax(-1), values)
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    torch.testing.assert_close(contexts.view_as(queries).double(), expected, atol=tolerance, rtol=0)


@given(counts=st.lists(st.integers(1, 20), min_size=1))
def test_table_keeps_every_appended_row(counts):
    rows, table = torch.arange(2.0 * sum(counts)).view(-1, 2), KeyValueTable()
    assert torch.equal([table.append_rows(part) for part in rows.split(counts)][-1], rows)
