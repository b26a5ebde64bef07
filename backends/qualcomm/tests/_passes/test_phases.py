"""The list of rules, and choosing from it."""

import importlib
import json
import pkgutil
import re

import pytest
import torch
from helpers import ROOT, export, ops
from torch import nn

from qnn_passes import QnnPassesError, rewrite
from qnn_passes._passes import rules
from qnn_passes._passes.engine.rule import Kind, Rule
from qnn_passes._passes.phases import REGISTRY, select

VOLUME = (1, 4, 4, 8, 8)


def network():
    return nn.Sequential(nn.ReflectionPad3d(1), nn.Conv3d(4, 4, 3), nn.BatchNorm3d(4), nn.InstanceNorm3d(4))


@pytest.mark.parametrize(
    ("choice", "pad_stays", "norm_stays"),
    [
        ({}, False, False),
        ({"rules": []}, True, True),
        ({"rules": ["pad"]}, False, True),
        ({"rules": "Border-Pad, instance_norm"}, False, False),
        ({"skip": ["pad"]}, True, False),
        ({"skip": "instance_norm"}, False, True),
    ],
)
def test_rules_by_name_or_family(choice, pad_stays, norm_stays):
    names = ops(rewrite(export(network(), VOLUME), **choice))
    assert ("pad.default" in names, "instance_norm.default" in names) == (pad_stays, norm_stays)


def test_unknown_rule_suggests_the_nearest():
    with pytest.raises(QnnPassesError, match=r"Unknown rule 'boarder_pad'\. Did you mean 'border_pad'"):
        rewrite(export(torch.sin, (2,)), skip=["boarder_pad"])


def test_every_rule_says_why_and_no_name_is_ambiguous():
    assert all(rule.summary for rule in REGISTRY.values())
    assert not set(REGISTRY) & {rule.family for rule in REGISTRY.values()}


def test_every_rule_shows_the_graph_before_and_after():
    for rule in REGISTRY.values():
        assert re.search(r"Before: .*After: ", rule.function.__doc__, re.DOTALL), rule.name


def test_every_rule_is_listed_and_has_a_name_of_its_own():
    modules = [
        importlib.import_module(found.name) for found in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}.")
    ]
    written = [rule.name for module in modules for rule in vars(module).values() if isinstance(rule, Rule)]
    assert sorted(written) == sorted([*REGISTRY, "barrier", "rows", "halves", "formula"])


def test_every_workaround_names_a_fault_and_no_optional_rule_does():
    assert all(rule.faults for rule in REGISTRY.values() if rule.kind is Kind.WORKAROUND)
    assert not any(rule.faults for rule in REGISTRY.values() if rule.kind.is_optional)


def test_a_kind_can_be_switched_off():
    assert {rule.kind for rule in select(skip="tuning,workarounds").rules} == {"canonical", "decompose", "legalize"}
    assert "batch_norm.default" not in ops(rewrite(export(network(), VOLUME), skip="tuning"))


def test_the_engine_imports_no_rule():
    assert not [
        file for file in (ROOT / "backends/qualcomm/_passes/engine").glob("*.py") if "..rules" in file.read_text()
    ]


def test_released_names_of_rules_and_families_are_known():
    released = json.loads((ROOT / "backends/qualcomm/tests/stored/v1/families.json").read_text())
    assert all(select(family).rules and select(names.split()).rules for family, names in released.items())
    assert {rule.name for rule in select("pad").rules} >= set(released["pad"].split())
