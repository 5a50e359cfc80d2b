"""What a thread's commands see and can reach. docs/architecture.md says how the parts fit together.

The supervisor and the holder import this package, so it imports nothing itself.
"""
