"""A FastAPI application that knows nothing of the sidecar. Each handler answers with what it got."""

from typing import Annotated, Literal

from fastapi import Body, Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, UploadFile
from fastapi.security import APIKeyQuery
from pydantic import BaseModel, Field

app = FastAPI(title="Warehouse", description="Knows what is in the warehouse")
seen = []


@app.middleware("http")
async def record(request, call_next):
    if request.url.path not in ["/seen", "/openapi.json"]:
        seen.append(f"{request.method} {request.url.path}")
    return await call_next(request)


@app.get("/seen", include_in_schema=False)
def take_seen():
    return [seen.pop(0) for _ in list(seen)]


class Reservation(BaseModel):
    quantity: int = Field(gt=0)
    note: str | None = None


class Shelf(BaseModel):
    id: str
    shelves: list["Shelf"] = []


class Box(BaseModel):
    kind: Literal["box"]
    width: int


class Tube(BaseModel):
    kind: Literal["tube"]
    length: int


@app.get("/stock/total")
def total():
    return {"total": 99}


@app.get("/stock/{sku}", operation_id="count", tags=["reading"])
def count(
    sku: str,
    site: Annotated[list[str] | None, Query()] = None,
    exact: bool = False,
    x_request_tag: Annotated[str | None, Header()] = None,
    session: Annotated[str | None, Cookie()] = None,
    key: Annotated[str | None, Depends(APIKeyQuery(name="key", auto_error=False))] = None,
):
    """How many of a product are left."""
    if sku == "gone":
        raise HTTPException(404, "no such product")
    return {"sku": sku, "site": site, "exact": exact, "tag": x_request_tag, "session": session, "key": key}


@app.get("/stock/{sku}/cost", include_in_schema=False)
def cost(sku: str):
    return {"secret": sku}


@app.post("/stock/{sku}/reservations", operation_id="reserve")
def reserve(sku: str, reservation: Reservation, urgent: bool = False) -> dict:
    return {"sku": sku, "urgent": urgent, **reservation.model_dump()}


@app.put("/shelves/{id}", operation_id="arrange")
def arrange(id: int, shelf: Shelf) -> Shelf:
    return Shelf(id=str(id), shelves=[shelf])


@app.post("/parcels", operation_id="pack")
def pack(parcel: Annotated[Box | Tube, Body(discriminator="kind")]):
    return parcel


@app.post("/sums", operation_id="add")
def add(numbers: list[int]):
    return sum(numbers)


@app.post("/audits", operation_id="audit")
def audit(reservation: Reservation | None = None):
    return {"got": reservation}


@app.post("/labels", operation_id="label")
def label(text: Annotated[str, Form()], sizes: Annotated[list[int], Form()]):
    return {"text": text, "sizes": sizes}


@app.post("/photos", operation_id="upload")
async def upload(caption: Annotated[str, Form()], front: UploadFile, others: list[UploadFile] | None = None):
    files = [front, *(others or [])]
    return {"caption": caption, "files": [[f.filename, f.content_type, (await f.read()).hex()] for f in files]}
