import pytest

import genloop
from tests.support.matrix import run_matrix


@pytest.mark.parametrize(("precision", "kernels"), [("fp32", "stock"), ("fp32", "native"), ("int4", "native")])
def test_strategies_compose(precision, kernels, checkpoint):
    run_matrix(genloop.load(checkpoint, device="cpu", precision=precision, kernels=kernels))
