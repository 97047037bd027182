"""Executors that run one model on several devices, each driven by a process of its own: a rank.

executor.py: the engine's side, over ranks that processes.py, machines.py or cluster.py (Ray) starts
worker.py: a rank's side

And what an engine shares with others:

connectors/: a cache beyond the device, and split prefill and decode
events.py: what the cache holds, for routers
"""
