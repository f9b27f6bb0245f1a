"""The REST API's request and response models. Class names are the OpenAPI schema names."""

import re
from datetime import date as Date
from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from nightgate.checks.results import Cause, CheckResult, Decision, Outcome

ISO_DATE = "^(19|2[0-9])[0-9]{2}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$"


def _parse_date(value: Any) -> Date:
    if not (isinstance(value, str) and re.fullmatch(ISO_DATE, value)):
        raise ValueError("write a date from 1900 to 2999, such as 2026-01-31")
    return Date.fromisoformat(value)


IsoDate = Annotated[
    Date,
    BeforeValidator(_parse_date),
    WithJsonSchema({"type": "string", "format": "date", "pattern": ISO_DATE}),
]
Name = Annotated[str, Field(min_length=1, max_length=1000)]


class Filter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dataset: Name | None = Field(None, description="The default is every dataset.")


class Paging(Filter):
    before: int = Field(0, ge=0, le=2**53, description="A run's id; 0 starts at the newest.")
    limit: int = Field(50, ge=1, le=1000)


class StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class FilesBody(StrictBody):
    files: list[Name] = Field(
        [],
        max_length=1000,
        description="Judge these, as the parts of one load. Each is one of the dataset's own "
        "exports, by its path from the project's folder.",
    )


class RunRequest(FilesBody):
    dataset: Name
    date: IsoDate | None = Field(None, description="The default is the newest date that is due.")
    report_only: bool = Field(False, description="Publish a failing load too.")


class RerunRequest(FilesBody):
    refetch: bool = Field(False, description="Judge the export as it is now, not the held copy.")


class DecisionRequest(StrictBody):
    reason: str = Field(min_length=1, max_length=10_000, description="Why. It is recorded.")
    who: Name = Field("api", description="Who decides. It is recorded as given.")


class ReleaseRequest(DecisionRequest):
    new_normal: bool = Field(False, description="Restart the measurements that failed from here.")
    blank_bad_values: bool = Field(False, description="Values that did not convert become NULL.")
    version: Name | None = Field(None, description="Which of the date's loads.")


class LoadCounts(BaseModel):
    dataset: str
    date: Date
    outcome: Outcome
    rows: int | None
    total_checks: int
    failed_count: int
    warning_count: int


class QualityReport(LoadCounts):
    """One load, as `--json` prints it."""

    passed: bool = Field(description="Whether the checks ran, and none holds the load.")
    checks: list[CheckResult]
    causes: list[Cause]
    notes: list[str]
    rows_set_aside: int
    provisional: bool
    decisions: list[Decision]
    next_commands: list[str]


class Run(LoadCounts):
    """One attempt at a load, as it ended then."""

    id: int
    at: datetime
    action: str = Field(description="`run` or `rerun`.")
    who: str
    version: str = Field(description="The start of the export's SHA-256; empty with no export.")
    passed: bool | None = Field(description="Null where the checks never ran.")


class RunPage(BaseModel):
    runs: list[Run] = Field(description="Newest first.")
    next_before: int | None = Field(description="Send it as `before` for the next page.")


class Problem(BaseModel):
    message: str = Field(description="The cause, and the fix.")
