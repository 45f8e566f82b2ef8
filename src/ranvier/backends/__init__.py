"""The backends, which run a plan on a device.

Each subpackage is one device. It provides `open_executor(plan, hardware)`. A device that may be missing from
the machine also provides `check_present(hardware)`.
"""
