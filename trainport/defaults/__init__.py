"""Pure functions that complete a job's spec: at submit, at its first placement and at a resume."""

from trainport.defaults.job import resolve, revise
from trainport.defaults.parallel import place, strategy_on
from trainport.defaults.script import resolve_script

__all__ = ["place", "resolve", "resolve_script", "revise", "strategy_on"]
