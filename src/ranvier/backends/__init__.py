"""Engines that run a plan. Each folder is a device, and offers `open_executor(plan, hardware)`."""
