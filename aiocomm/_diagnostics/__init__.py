"""The flight recorder, snapshots of it, and the diagnosis of whose fault a failure is."""

from aiocomm._diagnostics.cause import Cause, CauseKind, Subject
from aiocomm._diagnostics.diagnosis import PATIENCE
from aiocomm._diagnostics.evidence import Absence, RankIdentity, Snapshot
from aiocomm._diagnostics.formatter import diagnose, error_for
from aiocomm._diagnostics.recorder import Entry, Recorder, Signature
from aiocomm._diagnostics.report import Report
from aiocomm._diagnostics.saved import ReportBundle, history_to_save, load_report, save_report
from aiocomm._diagnostics.snapshot import take_snapshot
from aiocomm._diagnostics.stacks import INTERRUPT, interrupted, quote
from aiocomm._diagnostics.text import name_ranks, printable

__all__ = [
    "INTERRUPT",
    "PATIENCE",
    "Absence",
    "Cause",
    "CauseKind",
    "Entry",
    "RankIdentity",
    "Recorder",
    "Report",
    "ReportBundle",
    "Signature",
    "Snapshot",
    "Subject",
    "diagnose",
    "error_for",
    "history_to_save",
    "interrupted",
    "load_report",
    "name_ranks",
    "printable",
    "quote",
    "save_report",
    "take_snapshot",
]
