"""Engines that run a plan.

Each folder is a device. It offers `open_executor(plan, hardware)` and, if it can be missing,
`check_present(hardware)`.
"""
