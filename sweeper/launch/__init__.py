"""Run cells: the stages of a sweep, the launchers, and the supervisor that each job runs."""
