"""The parts of `service.scheduler.plan`. All are pure: no clock and no database."""
