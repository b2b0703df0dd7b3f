"""The bytecode interpreter: runs Python on fake tensors, and returns a graph with its guards and effects.

Each part imports only from those before it:

    steering, bytecode, values, guards, execution, objects, control_flow, torch_state, library, instructions, breaks,
    vm, outcomes, capture

Only `vm` and `capture` know the `Interpreter`. Any other part that needs it says how much in its `interface.py`.
"""
