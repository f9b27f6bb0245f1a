"""The REST API's routes, which delegate to `Gate`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer

from nightgate.api.gate import Gate, select_report
from nightgate.config.project import Project
from nightgate.core.errors import Fault, UsageError
from nightgate.core.records import Event
from nightgate.pipeline import maintenance
from nightgate.pipeline.context import get_current_time
from nightgate.pipeline.status import TableStatus
from nightgate.report.output import INDEX
from nightgate.report.pages import Site
from nightgate.rest.auth import REPORT_PATH, to_response
from nightgate.rest.exports import resolve_exports
from nightgate.rest.schemas import (
    DecisionRequest,
    Filter,
    IsoDate,
    Paging,
    Problem,
    QualityReport,
    ReleaseRequest,
    RerunRequest,
    RunPage,
    RunRequest,
)

LOAD_PATH = "/loads/{dataset}/{date}"
ERRORS = {
    400: "The body is not JSON.",
    401: "The token is missing or wrong.",
    403: "A file is not one of the dataset's exports.",
    404: "There is no such dataset, load or page.",
    409: "The load's state does not allow this.",
    413: "The body is too large.",
    422: "A value is missing or malformed.",
    503: "The project file is wrong, or there is a fault outside the data.",
}

# The token is checked before routing. This only names the scheme in the description.
router = APIRouter(
    dependencies=[Depends(HTTPBearer(auto_error=False))],
    responses={code: {"model": Problem, "description": text} for code, text in ERRORS.items()},
)


class ProjectUnavailableError(Fault):
    """The project file became invalid, or its `home` changed, while the server was running."""


class RequestContext:
    """The gate, and the project as it is loaded for one request."""

    def __init__(self, request: Request) -> None:
        self.gate: Gate = request.app.state.gate
        try:
            self.project: Project = self.gate.load_project()
        except UsageError as error:
            raise ProjectUnavailableError(str(error)) from error
        if self.project.home_path != request.app.state.home:
            raise ProjectUnavailableError("The project's `home` has changed. Restart the API.")

    def require_dataset(self, dataset: str) -> str:
        try:
            self.project.get_dataset(dataset)
        except UsageError as error:
            raise HTTPException(404, str(error)) from error
        return dataset


Context = Annotated[RequestContext, Depends()]


@router.post("/runs", response_model=QualityReport)
def start_run(body: RunRequest, context: Context) -> Response:
    """Run one load and return its report. A held load is not an error."""
    project, dataset = context.project, context.require_dataset(body.dataset)
    due_date = project.datasets[dataset].get_latest_due_date(get_current_time(), project.zone)
    files = resolve_exports(project, dataset, body.files)
    reports = context.gate.run(
        dataset, date=body.date or due_date, files=files, report_only=body.report_only
    )
    return to_response(select_report(reports, dataset).to_dict())


@router.get("/runs", response_model=RunPage)
def list_runs(page: Annotated[Paging, Query()], context: Context) -> Response:
    """List runs and reruns, however they were started. New ones never shift later pages."""
    dataset = context.require_dataset(page.dataset) if page.dataset else None
    ledger = maintenance.read_store(context.project).ledger
    events = ledger.list_attempts(dataset, page.before, page.limit + 1)
    runs = events[: page.limit]
    next_before = runs[-1].id if len(events) > page.limit else None
    return to_response({"runs": list(map(_serialize_run, runs)), "next_before": next_before})


def _serialize_run(event: Event) -> dict[str, Any]:
    fields = {"id": event.id, "dataset": event.dataset, "at": event.created_at}
    fields |= {"action": event.action, "who": event.who, "version": event.version}
    return fields | {"date": event.load_date} | event.details


@router.get("/status", response_model=list[TableStatus], name="status")
def get_status(context: Context) -> Response:
    """Return the state of each dataset and model: fresh, stale or held."""
    return to_response([table.to_dict() for table in context.gate.status()])


@router.get("/held", response_model=list[QualityReport])
def list_held(query: Annotated[Filter, Query()], context: Context) -> Response:
    """List the loads that are currently held, oldest first."""
    reports = context.gate.loads(context.require_dataset(query.dataset) if query.dataset else None)
    return to_response([report.to_dict() for report in reports if report.outcome == "quarantined"])


@router.get(LOAD_PATH, response_model=QualityReport)
def show_load(dataset: str, date: IsoDate, context: Context) -> Response:
    """Return one load's full report."""
    try:
        return to_response(context.gate.show(dataset, date).to_dict())
    except UsageError as error:
        raise HTTPException(404, str(error)) from error


@router.post(f"{LOAD_PATH}/rerun", response_model=QualityReport, name="rerun")
def rerun_load(
    dataset: str, date: IsoDate, context: Context, body: RerunRequest | None = None
) -> Response:
    """Evaluate a held or missing load again, with the current suite."""
    body = body or RerunRequest()
    files = resolve_exports(context.project, context.require_dataset(dataset), body.files)
    reports = context.gate.rerun(dataset, date, files=files, refetch=body.refetch)
    return to_response(select_report(reports, dataset).to_dict())


@router.post(f"{LOAD_PATH}/release", response_model=QualityReport, name="release")
def release_load(dataset: str, date: IsoDate, body: ReleaseRequest, context: Context) -> Response:
    """Publish a held, retracted or replaced load, and record the decision."""
    report = context.gate.release(context.require_dataset(dataset), date, **dict(body))
    return to_response(report.to_dict())


@router.post(f"{LOAD_PATH}/discard", response_model=QualityReport, name="discard")
def discard_load(dataset: str, date: IsoDate, body: DecisionRequest, context: Context) -> Response:
    """Close a held or missing load without publishing it."""
    report = context.gate.discard(context.require_dataset(dataset), date, **dict(body))
    return to_response(report.to_dict())


@router.post(f"{LOAD_PATH}/retract", response_model=QualityReport, name="retract")
def retract_load(dataset: str, date: IsoDate, body: DecisionRequest, context: Context) -> Response:
    """Take a published load out of the tables and the baseline."""
    report = context.gate.retract(context.require_dataset(dataset), date, **dict(body))
    return to_response(report.to_dict())


@router.get(
    f"{REPORT_PATH}/{{page:path}}",
    responses={200: {"content": {"text/html": {}}}},
    response_class=Response,
    name="report_page",
)
def get_report_page(page: str, context: Context) -> Response:
    """Render a page of the HTML report. The first is `index.html`."""
    site = Site(context.project, maintenance.read_store(context.project), get_current_time())
    if html := site.render_page(page or INDEX):
        return HTMLResponse(html)
    raise HTTPException(404, f"The report has no such page. It starts at {REPORT_PATH}/.")
