"""The JSON API. The docstrings and descriptions here are its documentation."""

import io
import tempfile
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi import Path as InPath
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from burnish.errors import InputError
from burnish.readers.images import UnreadableImage, open_image
from burnish.readers.intensity import Intensity
from burnish.report.pictures import data_address
from burnish.report.wording import valid_text
from burnish.runs import Run
from burnish.web.playground import Catalogue, GalleryImage, NotAble, NotFound, Playground

router = APIRouter(prefix="/api")

_SHOWN_SIDE = 512
_IMAGE_BODY = {
    "requestBody": {"required": True, "content": {"image/*": {"schema": {"type": "string", "format": "binary"}}}}
}


class ImageHit(BaseModel):
    path: str = Field(description="The image's file.")
    url: str = Field(description="Where this server has a small copy of it.")
    text: str | None = Field(description="Its caption or label in the data.")


class Hit(ImageHit):
    score: float = Field(description="The cosine between it and the query.")


class Answer(BaseModel):
    text: str = Field(description="What the model says.")
    score: float | None = Field(None, description="For an answer, its share of the choices' probability.")


class Label(BaseModel):
    text: str = Field(description="The label. It is empty where an image may have several, and has none.")
    score: float = Field(description="Its calibrated probability.")


class Region(BaseModel):
    text: str = Field(description="The class.")
    pixels: int = Field(description="Its area in the image.")
    colour: str = Field(description="Its colour in the overlay, as #rrggbb.")


class Segmented(BaseModel):
    regions: list[Region] = Field(description="One for each of the model's classes.")
    mask: str = Field(description="A PNG of the image's size with the training masks' values, as a data URL.")
    overlay: str = Field(description="The classes drawn over a small copy of the image, as a data URL.")


class Model(BaseModel):
    abilities: list[str] = Field(
        description="Which of search, neighbours, classify, segment, caption, ask and generate it has."
    )


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str = Field(min_length=1, max_length=50_000, description="The input.")
    beams: int | None = Field(None, ge=1, le=16, description="By default, what the model was released with.")


def _catalogue(request: Request) -> Catalogue:
    return request.app.state.catalogue


Runs = Annotated[Catalogue, Depends(_catalogue)]
Name = Annotated[str | None, Query(alias="run", description="The run's name, where the server has several.")]
Top = Annotated[int, Query(ge=1, le=1000, description="How many images to give.")]


def _run(catalogue: Runs, name: Name = None) -> Run:
    return catalogue.find(name)


NamedRun = Annotated[Run, Depends(_run)]


def _playground(catalogue: Runs, run: NamedRun) -> Playground:
    return catalogue.playground(run)


Released = Annotated[Playground, Depends(_playground)]


async def _body(request: Request) -> bytes:
    return await request.body()


def _upload(body: Annotated[bytes, Depends(_body)], run: NamedRun) -> Image.Image:
    return _decoded(body, run, _SHOWN_SIDE)


def _whole_upload(body: Annotated[bytes, Depends(_body)], run: NamedRun) -> Image.Image:
    return _decoded(body, run, None)


def _decoded(body: bytes, run: Run, side: int | None) -> Image.Image:
    with tempfile.TemporaryDirectory(prefix="burnish-") as folder:  # the one decoder reads files
        path = Path(folder, "upload")
        path.write_bytes(body)
        try:
            image = open_image(path, side, Intensity.of_run(run.config))
            image.load()
        except UnreadableImage as error:
            raise InputError(f"The upload {error.problem}. Send an image file's bytes as the whole body.") from error
    return image


Upload = Annotated[Image.Image, Depends(_upload)]
WholeUpload = Annotated[Image.Image, Depends(_whole_upload)]


@router.get("/runs")
def runs(catalogue: Runs) -> list[str]:
    """The names of the runs."""
    return list(catalogue.runs())


@router.get("/summary")
def summary(run: NamedRun) -> dict[str, Any]:
    """A run's summary.json: its status, its metrics and its verdict."""
    return run.summary


@router.get("/history")
def history(
    run: NamedRun, after: Annotated[int, Query(description="Leave out this step and the earlier ones.")] = -1
) -> list[dict[str, Any]]:
    """The lines of a run's metrics.jsonl, without the large ones about layers."""
    return [line for line in run.history if line["step"] > after and line.get("kind") != "layers"]


@router.get("/model")
def model(playground: Released) -> Model:
    """What the run's model can do. The first call loads it."""
    return Model(abilities=playground.abilities())


@router.get("/search")
def search(
    playground: Released,
    query: Annotated[str, Query(min_length=1, max_length=2000, description="What to look for, in words.")],
    top: Top = 10,
    name: Name = None,
) -> list[Hit]:
    """The images nearest to a text, best first."""
    return _hits(_able(playground, "search").search(query, top), name)


@router.post("/neighbours", openapi_extra=_IMAGE_BODY)
def neighbours(playground: Released, image: Upload, top: Top = 10, name: Name = None) -> list[Hit]:
    """The images nearest to the one that is sent, best first."""
    return _hits(_able(playground, "neighbours").neighbours(image, top), name)


@router.post("/classify", openapi_extra=_IMAGE_BODY)
def classify(
    playground: Released,
    image: Upload,
    top: Annotated[int | None, Query(ge=1, description="How many labels. By default those that the image has.")] = None,
) -> list[Label]:
    """A classifier's labels for the image that is sent, likeliest first."""
    rows = _able(playground, "classify").call("classify", [image], top=top)
    return [Label(text=valid_text(row["text"]), score=row["score"]) for row in rows]


@router.post("/segment", openapi_extra=_IMAGE_BODY)
def segment(playground: Released, image: WholeUpload) -> Segmented:
    """A segmenter's mask for the image that is sent, and each class's area."""
    found = _able(playground, "segment").segment(image)
    regions = [
        Region(text=valid_text(name), pixels=pixels, colour=f"#{colour:06x}")
        for (name, pixels), colour in zip(found.areas.items(), found.legend.shown_colours())
    ]
    overlay = found.overlay
    overlay.thumbnail((2 * _SHOWN_SIDE, 2 * _SHOWN_SIDE))
    return Segmented(regions=regions, mask=data_address(found.mask), overlay=data_address(overlay, "jpeg", quality=88))


@router.post("/caption", openapi_extra=_IMAGE_BODY, response_model_exclude_none=True)
def caption(playground: Released, image: Upload) -> Answer:
    """A caption for the image that is sent."""
    return Answer(**_able(playground, "caption").call("caption", [image])[0])


@router.post("/ask", openapi_extra=_IMAGE_BODY)
def ask(
    playground: Released,
    image: Upload,
    question: Annotated[str, Query(min_length=1, max_length=2000, description="The question.")],
    choice: Annotated[
        list[str] | None,
        Query(max_length=200, description="Once for each answer to choose from. By default, training's."),
    ] = None,
) -> Answer:
    """The answer to a question about the image that is sent."""
    return Answer(**_able(playground, "ask").call("ask", image, question, choice))


@router.post("/generate", response_model_exclude_none=True)
def generate(playground: Released, given: Input) -> Answer:
    """A text model's output."""
    return Answer(text=_able(playground, "generate").call("generate", given.text, given.beams), score=None)


@router.get("/images")
def images(playground: Released, top: Top = 10, name: Name = None) -> list[ImageHit]:
    """A few images from all over the data."""
    entries = playground.gallery().entries
    return [_picture(entry, name) for entry in entries[:: max(1, len(entries) // top)][:top]]


@router.get("/images/{key}", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}})
def image(
    playground: Released, run: NamedRun, key: Annotated[str, InPath(description="The end of an image's url.")]
) -> Response:
    """A small copy of one of the data's images."""
    if (file := playground.gallery().files.get(key)) is None:
        raise NotFound("The data has no such image.")
    # Always encoded afresh: browsers cannot show every format, and no file leaves as it is.
    picture, buffer = open_image(file, _SHOWN_SIDE // 2, Intensity.of_run(run.config)), io.BytesIO()
    picture.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
    picture.save(buffer, "jpeg", quality=88, comment=b"")
    return Response(buffer.getvalue(), media_type="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})


def _able(playground: Playground, ability: str) -> Playground:
    if ability not in (abilities := playground.abilities()):
        raise NotAble(f"This model has no /api/{ability}. It has: {', '.join(abilities)}.")
    return playground


def _picture(entry: GalleryImage, run: str | None) -> ImageHit:
    url = f"/api/images/{entry.digest}" + (f"?{urlencode({'run': run})}" if run else "")
    return ImageHit(path=valid_text(entry.name), url=url, text=entry.text and valid_text(entry.text))


def _hits(found: list[tuple[GalleryImage, float]], run: str | None) -> list[Hit]:
    return [Hit(**dict(_picture(entry, run)), score=score) for entry, score in found]
