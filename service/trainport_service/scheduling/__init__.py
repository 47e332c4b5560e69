"""The parts of `service.scheduler.plan`, which are pure, and its ties to the database.

Those are `dispatch`, which carries a plan out, and `lanes` and `quotas`, which read for it.
"""
