"""Cache connectors.

offloading.py: blocks in host memory (host.py), which copier.py fills, and behind that on disk.py
nixl.py: the same, and fetching from another server's host memory, if peers.py allows it. It asks
that server's side_channel.py where the blocks lie, and agent.py reads them
"""
