from trainport.kinds import METRICS, Metric, as_cost

RISING_METRICS = {name for name, goal in METRICS.items() if goal == "maximize"}
__all__ = ["RISING_METRICS", "Metric", "as_cost"]
