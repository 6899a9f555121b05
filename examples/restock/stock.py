"""A FastAPI service. Its operations are its skills.

Usage: python stock.py PORT
"""

import sys

import uvicorn
from fastapi import FastAPI, HTTPException

app = FastAPI(title="Stock", description="Knows what is in the warehouse")
PRODUCTS = {"P1001": {"name": "green tea", "left": 12, "sold_per_week": [30, 42, 36]}}


@app.get("/products/{product_id}", operation_id="look_up")
def look_up(product_id: str) -> dict[str, object]:
    """Says how many of a product are left, and how many were sold."""
    if product_id not in PRODUCTS:
        raise HTTPException(404, "no such product")
    return PRODUCTS[product_id]


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]))
