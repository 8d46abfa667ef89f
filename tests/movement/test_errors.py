"""What the ops refuse."""

import pytest
import torch

import cute_kernels as ck

X, INDEX = torch.zeros(4, 6), torch.zeros(4, dtype=torch.int64)


def leaf(dtype=torch.float32):
    return torch.zeros(4, 6, dtype=dtype, requires_grad=True)


def twice_differentiated():
    src = leaf()
    torch.autograd.grad(ck.scatter_add_rows(X.clone(), INDEX, src, weights=X[:, 0]).sum(), src, create_graph=True)


REFUSED = {
    "x is a list": lambda: ck.permute([1], (0,)),
    "x has dtype torch.complex128": lambda: ck.permute(X.to(torch.complex128), (1, 0)),
    "x is a lazily conjugated": lambda: ck.permute(X.to(torch.complex64).conj(), (1, 0)),
    "x is a nested or torch.sparse_coo": lambda: ck.gather_rows(X.to_sparse(), INDEX),
    r"dims is \(0, -2\)": lambda: ck.permute(X, (0, -2)),
    r"dims is \(0, 2\)": lambda: ck.permute(leaf(), (0, 2)),
    "dims is 1": lambda: ck.permute(X, 1),
    r"out has shape \(4, 6\)": lambda: ck.permute(X, (1, 0), out=X.clone()),
    "out has dtype torch.float16": lambda: ck.permute(X, (0, 1), out=X.half()),
    "out has shape .* may share memory": lambda: ck.scatter_add_rows(X[:1].expand(4, 6), INDEX, X),
    "x requires a gradient, and ck.permute with out": lambda: ck.permute(leaf(), (0, 1), out=X.clone()),
    "index is a list": lambda: ck.gather_rows(X, [0]),
    "index has dtype torch.int16": lambda: ck.gather_rows(X, INDEX.short()),
    r"index has shape \(2, 2\)": lambda: ck.gather_rows(X, INDEX.view(2, 2)),
    "index is on meta but x is on cpu": lambda: ck.gather_rows(X, INDEX.to("meta")),
    r"x has shape \(\)": lambda: ck.gather_rows(X[0, 0], INDEX),
    r"x has shape \(2147483648, 6\); split": lambda: ck.gather_rows(X[:1].expand(2**31, 6), INDEX),
    "x has dtype torch.float64 and requires a gradient": lambda: ck.gather_rows(leaf(torch.float64), INDEX),
    "out has dtype torch.float64": lambda: ck.scatter_add_rows(X.double(), INDEX, X.double()),
    "src has dtype torch.float16": lambda: ck.scatter_add_rows(X, INDEX, X.half()),
    r"src has shape \(3, 6\)": lambda: ck.scatter_add_rows(X, INDEX, X[:3]),
    r"weights has shape \(4, 1\)": lambda: ck.scatter_add_rows(X, INDEX, X, weights=X[:, :1]),
    "weights has dtype torch.int64": lambda: ck.scatter_add_rows(X, INDEX, X, weights=INDEX),
    "out is a leaf": lambda: ck.scatter_add_rows(leaf()[1:], INDEX, X),
    "the gradient of a weighted ck.scatter_add_rows has no backward": twice_differentiated,
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_error_names_the_argument(message):
    with ck.simulate("sm_90a"), pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        REFUSED[message]()


def test_cpu_tensors_need_the_simulator():
    with pytest.raises(ValueError, match="x is on cpu; move it to a CUDA device"):
        ck.permute(X, (1, 0))
