"""Process groups: check the arguments, describe the operation, hand it on, and see it end."""

from aiocomm._group.joining import init_process_group
from aiocomm._group.process_group import ProcessGroup
from aiocomm._group.scope import Scope
from aiocomm._group.work import Work, WorkResult

__all__ = ["ProcessGroup", "Scope", "Work", "WorkResult", "init_process_group"]
