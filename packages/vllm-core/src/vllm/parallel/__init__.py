"""One model on several devices, each driven by a process of its own: a rank.

tensor.py: dividing the layers that declare it, which rehearsal.py checks
outline.py: a model's flow, from which stages.py works out where to cut it
division.py: refusing sizes that can't work
executor.py: the engine's side, over ranks that processes.py or cluster.py starts
worker.py, runner.py: a rank's side, which reaches the others through links.py
"""
