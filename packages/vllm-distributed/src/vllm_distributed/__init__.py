"""Executors that run one model on several devices, each driven by a process of its own: a rank.

executor.py: the engine's side, over ranks that processes.py or cluster.py (Ray) starts
worker.py: a rank's side
"""
