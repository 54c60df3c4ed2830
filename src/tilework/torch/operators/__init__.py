"""ATen's operators, as rows over `tw` operations. Importing a module registers its rows."""

from tilework.torch.operators import attention as attention
from tilework.torch.operators import creation as creation
from tilework.torch.operators import elementwise as elementwise
from tilework.torch.operators import gradients as gradients
from tilework.torch.operators import indexing as indexing
from tilework.torch.operators import layers as layers
from tilework.torch.operators import reductions as reductions
from tilework.torch.operators import views as views
from tilework.torch.operators.table import ROWS, Call, decompositions, find_row, row, translate

__all__ = ["ROWS", "Call", "decompositions", "find_row", "row", "translate"]
