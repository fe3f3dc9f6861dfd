"""Pipeline schedules as data: build one by name, by search or by hand, then time it. Needs no torch."""

from rankwise.schedules.actions import Action
from rankwise.schedules.auto import search
from rankwise.schedules.costs import Costs
from rankwise.schedules.recipes import KINDS, named
from rankwise.schedules.schedule import Schedule
from rankwise.schedules.simulator import Span, Timeline, simulate

__all__ = ["KINDS", "Action", "Costs", "Schedule", "Span", "Timeline", "named", "search", "simulate"]
