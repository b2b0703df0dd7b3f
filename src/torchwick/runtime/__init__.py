"""The compiled callable, and the back ends that run its graphs."""
