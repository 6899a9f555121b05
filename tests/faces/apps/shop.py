"""A FastAPI service that knows nothing of MCP. Usage: python shop.py PORT"""

import datetime
import sys

import uvicorn
from fastapi import FastAPI, HTTPException, Response
from pydantic import BaseModel

app = FastAPI(description="Sells goods")


class Order(BaseModel):
    quantity: int


class Receipt(BaseModel):
    product: str
    quantity: int
    at: datetime.datetime


@app.post("/products/{product}/orders", operation_id="order")
def order(product: str, order: Order) -> Receipt:
    """Orders a product."""
    if order.quantity > 3:
        raise HTTPException(409, "only 3 are left")
    # With no time zone, which the `date-time` of its schema does not allow.
    return Receipt(product=product, quantity=order.quantity, at=datetime.datetime(2026, 1, 1))


@app.get("/products", operation_id="products")
def products() -> list[str]:
    return ["tea"]


@app.get("/logo", operation_id="logo", response_class=Response)
def logo():
    return Response(b"\x89PNG", media_type="image/png")


uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
