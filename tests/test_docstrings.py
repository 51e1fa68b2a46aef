"""Every public name has a docstring, with an example that runs."""

import doctest
from contextlib import chdir
from importlib import import_module
from inspect import ismodule

import pytest
import torch

import fastloss

MODULES = ["", ".nn", ".paired", ".optim", ".extend", ".metrics", ".distributed", ".dropin.insightface"]
MODULES += [".dropin.pml.losses", ".dropin.pml.miners", ".dropin.sentence_transformers"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (import_module(f"fastloss{suffix}") for suffix in MODULES)
    for name in module.__all__
    if not ismodule(getattr(module, name))
}
PUBLIC |= {name: getattr(fastloss.nn.ArcFace, name) for name in ("add_classes", "keep_classes")}
NEEDS_FILES = ["fastloss.dropin.insightface.reshard_checkpoints"]


def run_example(name, folder):
    scope = vars(fastloss.extend) | {"torch": torch, "fastloss": fastloss}
    test, report = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, None), []
    with chdir(folder):
        result = doctest.DocTestRunner().run(test, out=report.append)
    assert not result.failed, "".join(report)
    assert result.attempted or hasattr(PUBLIC[name], "_fields") or name in NEEDS_FILES


@pytest.mark.parametrize("name", PUBLIC)
def test_example(name, tmp_path, pools):
    if "torch.distributed." in PUBLIC[name].__doc__:
        pools[2].run(run_example, name, tmp_path)
    else:
        run_example(name, tmp_path)
