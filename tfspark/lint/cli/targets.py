"""The target to check and its result, which pass between the command and its child process."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from tfspark.lint.edits import Edit
from tfspark.lint.findings import Finding

Kind = Literal["script", "notebook", "function", "stored"]


@dataclass(frozen=True)
class Target:
    kind: Kind
    path: str
    function: str | None = None
    arguments: Sequence[str] = ()
    loss: str | None = None
    batch_sizes: list[int] | None = None
    ignore: Sequence[str] = ()
    timeout: int = 120
    has_sandbox: bool = True
    has_stand_ins: bool = False
    edited: dict[str, str] = field(default_factory=dict)  # by path, text to run in a file's place

    def unchecked(self, reason: str) -> "CheckResult":
        """A script that cannot be checked is skipped. For any other target the command fails."""
        is_script = self.kind in ("script", "notebook")
        return CheckResult(skipped=reason) if is_script else CheckResult(error=reason)


@dataclass(frozen=True)
class CheckResult:
    findings: list[Finding] = field(default_factory=list)
    error: str | None = None  # why the command fails
    skipped: str | None = None  # why a script could not be checked
    notes: list[str] = field(default_factory=list)  # what the check of a script left out
    lacks_data: bool = False  # stand-ins may get the script further
    edited: dict[str, str] = field(default_factory=dict)  # the fixed text of each file, by path
    fixes: int = 0

    @classmethod
    def loads(cls, text: str) -> Self:
        saved = json.loads(text)
        for fields in saved["findings"]:
            fields["details"] = tuple(fields["details"])
            fields["_edits"] = tuple(Edit(*edit) for edit in fields["_edits"])
        return cls(**saved | {"findings": [Finding(**f) for f in saved["findings"]]})
