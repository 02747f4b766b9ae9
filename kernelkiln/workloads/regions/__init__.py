"""Turns the graphs of a workload's run into regions, with their costs and their tasks."""
