"""One model on several devices, each driven by a process of its own: a rank.

tensor.py: sharding the layers that declare it, which dry_run.py checks
outline.py: a model's flow, from which stages.py works out where to cut it
division.py: refusing sizes that can't work
runner.py: a rank's part of each step, which reaches the others through links.py

The executors that start the ranks are in the package vllm-distributed.
"""
