"""Prefect flows, tasks, schedules and executors."""
