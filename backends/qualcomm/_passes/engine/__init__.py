"""Applies rules to a graph. It knows their kinds, and no rule by name."""

from .bounds import Wholeness
from .call import Call
from .editor import Context, Editor
from .rule import Decline, Rule, builtin, fault, graph_rule

__all__ = ["Call", "Context", "Decline", "Editor", "Rule", "Wholeness", "builtin", "fault", "graph_rule"]
