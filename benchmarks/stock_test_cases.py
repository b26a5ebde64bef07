"""The operator modules of the stock backend's own tests, with the inputs that those tests give them."""

import ast
import contextlib
import copy
import importlib
import unittest
from pathlib import Path

import torch
from executorch.backends.qualcomm.tests import models
from executorch.backends.qualcomm.utils import check_qnn_version, constants


def cases():
    """{"test#n": make}. The test module needs packages that the wheel lacks, so only one class of it is run."""
    found = {}

    class Recorder(unittest.TestCase):
        def lower_module_and_test_output(self, module, inputs, **options):
            if options.get("assert_output_equal", True) and all(isinstance(x, torch.Tensor) for x in inputs):
                name = self.id().rsplit("test_qnn_backend_", 1)[-1]
                number = sum(key.startswith(f"{name}#") for key in found)
                found[f"{name}#{number}"] = lambda: (copy.deepcopy(module).eval(), tuple(inputs))

    tree = ast.parse(Path(models.__file__).with_name("test_qnn_delegate.py").read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if getattr(node, "name", "") == "TestQNNFloatingPointOperator"]
    scope = {name: importlib.import_module(name) for name in ("itertools", "random", "unittest")}
    scope |= vars(models) | vars(constants) | vars(check_qnn_version) | {"TestQNN": Recorder}
    exec(compile(tree, "test_qnn_delegate.py", "exec"), scope)
    tests = scope["TestQNNFloatingPointOperator"]
    for name in unittest.defaultTestLoader.getTestCaseNames(tests):
        torch.manual_seed(0)
        scope["random"].seed(0)
        # A few tests need a device or helpers of their own; the cases that they gave up to then are kept.
        with contextlib.suppress(unittest.SkipTest, NameError, AttributeError):
            getattr(tests(name), name)()
    return found
