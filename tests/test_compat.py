"""What fastloss relies on each of PyTorch's private names for, so that a release which changes one fails here."""

import ast
import copy
import inspect
import pickletools
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint

from fastloss import _compat
from fastloss.core import callers
from fastloss.core.head import Subset

PACKAGE = Path(_compat.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree):
    inherited = {*dir(nn.Module()), *dir(torch.Tensor), *dir(torch.optim.SGD([torch.zeros(1)]))}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in _compat.MODULE_METHODS:
            if node.attr in inherited or ast.unparse(node).startswith(("torch.", "nn.", "dist.", "dcp.")):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield ast.unparse(node)


def test_no_other_file_touches_a_private_name():
    uses = {path.relative_to(PACKAGE): [*private_uses(ast.parse(path.read_text()))] for path in PACKAGE.rglob("*.py")}
    assert {str(path): found for path, found in uses.items() if found}.keys() == {"_compat.py"}


def test_every_name_has_a_test():
    defined = re.findall(r"^(?:def )?([a-zA-Z]\w*)(?:\(|:| =)", inspect.getsource(_compat), re.M)
    assert not [name for name in defined if f"_compat.{name}" not in Path(__file__).read_text()]


def test_the_compiler_skips_what_is_disabled_and_folds_what_is_constant():
    traced = _compat.disable_compile(lambda: torch.compiler.is_compiling())
    assert not torch.compile(lambda x: (x + 1, traced()), backend="eager")(torch.ones(1))[1]
    untraceable = _compat.assume_constant_result(lambda: len(inspect.stack()) > 0)
    assert torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.ones(1)) == 2


def test_a_replaced_record_crosses_a_graph_break():
    untraced = _compat.disable_compile(lambda record: [*record])
    compiled = torch.compile(lambda x, old: untraced(_compat.replaced(old, ids=x + 1)), backend="eager")
    assert compiled(torch.zeros(()), Subset()) == [*Subset(ids=1)]


def test_exporting_is_told_from_compiling():
    class Flagged(nn.Module):
        def forward(self, x):
            return x + _compat.is_exporting()

    x = torch.zeros(1)
    assert torch.export.export(Flagged(), (x,)).module()(x) == 1
    assert torch.compile(Flagged(), backend="eager", fullgraph=True)(x) == Flagged()(x) == 0


def test_autocast_and_autograd_can_be_skipped():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), _compat.without_autocast(), _compat.below_autograd():
        product = x @ x
    assert (product.dtype, product.requires_grad) == (torch.float32, False)


def test_subclasses():
    class Plain(torch.Tensor):
        __torch_function__ = _compat.no_torch_function

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    plain = _compat.make_subclass(Plain, torch.ones(2))
    assert (type(plain), type(plain + 1)) == (Plain, torch.Tensor)
    assert _compat.make_wrapper_subclass(Wrapper, (2**40, 3), dtype=torch.float32, device="cpu").shape == (2**40, 3)


def test_trees():
    tree = {"a": [1, "b"], "c": (2,)}
    assert _compat.leaves(_compat.map_leaves_of_type(int, lambda n: -n, tree)) == [-1, "b", -2]


def test_an_assertion_names_its_cause():
    _compat.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the cause"):
        _compat.assert_async(torch.tensor(False), "the cause")


def test_a_view_shares_its_version():
    x = torch.ones(2)
    before = _compat.version(x)
    x[:1].add_(1)
    assert _compat.version(x) == before + 1


def test_views_and_their_nodes():
    leaf = torch.ones(2, 3, requires_grad=True)
    views = [leaf.t(), leaf.mT, leaf.T, leaf.view(3, 2), leaf[...]]
    assert all(_compat.is_view(view) and view.grad_fn.name() in _compat.VIEW_NODES for view in views)
    assert not _compat.is_view(leaf)


def test_whether_a_gradient_ends_in_grad():
    leaf, other, found = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    product = leaf * other
    product.register_hook(lambda _: found.append(_compat.will_accumulate(product.grad_fn.next_functions[0][0])))
    for inputs in (None, [other]):
        product.backward(inputs=inputs, retain_graph=True)
    torch.autograd.grad(product, leaf)
    assert found == [True, False, False]
    assert not _compat.has_gradient_hooks(leaf)
    leaf.register_hook(print)
    assert _compat.has_gradient_hooks(leaf)


def test_the_calls_that_read_grad():
    names, found = [*_compat.UNSCALING_CALLS, _compat.CLIP_BY_NORM_CALL, _compat.STEP_CALL], set()

    class Watched(nn.Parameter):
        @property
        def grad(self):
            found.update(frame.f_code.co_qualname for frame in callers.named(names))

    parameter = Watched(torch.ones(1))
    optimizer = torch.optim.SGD([parameter])
    for scaler in (torch.amp.GradScaler("cpu"), ShardedGradScaler("cpu")):
        scaler.scale(parameter)
        scaler._unscale_grads_(optimizer, torch.ones(()), torch.zeros(()), True)
    nn.utils.clip_grads_with_norm_([parameter], 1.0, torch.ones(()))
    optimizer.step()
    assert found == set(names)


def test_an_uncoalesced_tensor_shows_its_own_storage():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    _compat.sparse_values(sparse)[0] = 4.0
    assert (_compat.sparse_indices(sparse).tolist(), sparse.to_dense().tolist()) == ([[1, 1]], [0, 7, 0])


def test_an_allowed_type_takes_the_optimizers_fast_path():
    class Marked(nn.Parameter):
        pass

    parameter = Marked(torch.ones(1))
    parameter.grad = torch.ones(1)
    with (
        patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
        patch("torch._foreach_add_") as fast,
    ):
        torch.optim.SGD([parameter]).step()
        assert not fast.called
        _compat.allow_foreach(Marked)
        torch.optim.SGD([parameter]).step()
        assert fast.called


@pytest.mark.parametrize("name", _compat.MODULE_METHODS)
def test_a_parent_calls_the_methods_that_modules_override(name):
    parent = nn.Sequential(nn.Linear(1, 1))
    with patch.object(parent[0], name, wraps=getattr(parent[0], name)) as method:
        parent.double().load_state_dict(parent.state_dict())
    assert method.call_count == 1
    assert name == "_apply" or method.call_args.args[1] == "0."


def test_a_modules_own_tensors():
    module = nn.BatchNorm1d(2)
    del _compat.own_parameters(module)["bias"], _compat.own_buffers(module)["running_var"]
    twin = copy.copy(module)
    _compat.replace_buffers(twin, {})
    assert [*module.state_dict()] == ["weight", "running_mean", "num_batches_tracked"]
    assert [*twin.state_dict()] == ["weight"]


def test_accumulation_hooks():
    parameter = nn.Parameter(torch.ones(1))
    assert _compat.accumulation_hooks(parameter) == []
    parameter.register_post_accumulate_grad_hook(hook := lambda _: None)
    assert _compat.accumulation_hooks(parameter) == [hook]


def test_ddp_looks_for_embeddings_among_the_named_modules():
    source = inspect.getsource(getattr(nn.parallel.DistributedDataParallel, _compat.DDP_REDUCER.split(".")[1]))
    assert "named_modules" in source
    assert "Embedding" in source


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_two_runs_find_one_object(reentrant):
    runs = []

    def function(x):
        names = _compat.CHECKPOINT_REPEATS if runs else _compat.CHECKPOINT_FIRST_RUNS
        owner = next(filter(None, map(_compat.checkpoint_of, callers.named(names))))
        runs.append((owner, _compat.backward_pass_id() != -1, _compat.saved_tensors_are_hooked()))
        return x.sin()

    checkpoint(function, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    assert runs == [(runs[0][0], False, not reentrant), (runs[0][0], True, not reentrant)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoints_metadata_names_no_other_private_object(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    words = {word for _, word, _ in pickletools.genops((tmp_path / ".metadata").read_bytes()) if isinstance(word, str)}
    known = _compat.private_metadata_globals()
    words -= vars(dcp.metadata).keys()
    assert {word for word in words if word.isidentifier() and is_private(word)} == {name for _, name in known}
    assert all(getattr(sys.modules[module], name) is item for (module, name), item in known.items())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch was built without oneDNN")
def test_onednn():
    x, weight, bias = torch.randn(9, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(_compat.onednn_linear(x, weight, bias), x @ weight.T + bias)
    assert isinstance(_compat.cpu_has_bfloat16(), bool)
