"""The engine in a child process, so that HTTP and tokenizing never hold up a step.

AsyncLLM        -- async_llm.py: the front end, on an event loop
TrainedFrontEnd -- training.py: its methods for trainers, whose arguments go by calls.py
Generation      -- generation.py: one caller's outputs, until it reads them
EngineProcess   -- process.py: starts the child, and talks to it in the messages of wire.py
Replicas        -- replicas.py: several of those, with the `ReplicaRouter` of router.py
child.py, loop.py: the child's life, and its work
"""
