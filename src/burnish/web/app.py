"""The app, put together."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from burnish import __version__
from burnish.errors import BurnishError, InputError
from burnish.report.wording import valid_text
from burnish.web import endpoints, pages
from burnish.web.access import Access
from burnish.web.catalogue import Catalogue, NotAble, NotFound
from burnish.web.guard import Guard

_STATUSES = {NotFound: 404, NotAble: 409, InputError: 400, BurnishError: 500}


def create_app(catalogue: Catalogue, access: Access) -> FastAPI:
    app = FastAPI(
        title="burnish",
        version=__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from the network
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.catalogue = catalogue
    app.include_router(endpoints.router)
    app.include_router(pages.router)
    app.add_middleware(Guard, access=access)

    @app.exception_handler(BurnishError)
    def explain(_: Request, error: BurnishError) -> JSONResponse:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        return JSONResponse({"detail": valid_text(str(error))}, status)

    @app.exception_handler(RequestValidationError)
    def explain_request(_: Request, error: RequestValidationError) -> JSONResponse:
        """In one sentence like the others, and without sending the input back."""
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}." for fault in error.errors()[:5]]
        return JSONResponse({"detail": valid_text(" ".join(faults))}, 400)

    return app
