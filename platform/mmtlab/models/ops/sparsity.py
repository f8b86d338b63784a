"""Products with a sparse matrix whose pattern is known, outside autograd."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


@dataclass(frozen=True)
class SparsityPattern:
    """The positions of a (rows, units) matrix's stored values, in compressed sparse row form."""

    row_offsets: Tensor  # (rows + 1,)
    columns: Tensor  # (values,)

    def multiply_values(self, values: Tensor, matrix: Tensor) -> Tensor:
        """Return the product of the sparse matrix of `values` and `matrix` (units, width)."""
        return embedding_bag(
            self.columns,
            matrix,
            self.row_offsets,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )

    def sample_product(self, inputs: Tensor, matrix: Tensor) -> Tensor:
        """Return the values of `inputs @ matrix.T` at the pattern's positions."""
        product = torch.sparse_csr_tensor(
            self.row_offsets,
            self.columns,
            inputs.new_zeros(len(self.columns)),
            (len(inputs), len(matrix)),
            check_invariants=False,
        )
        torch.sparse.sampled_addmm(product, inputs.contiguous(), matrix.T, out=product)
        return product.values()
