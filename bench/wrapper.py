"""The peer of `fobor serve`: FastAPI around open_clip, as a user would write it, in bf16 where the CPU has that."""

import io

import open_clip
import torch
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image

from bench.peers import has_bf16
from fobor.toolkit.options import DEFAULT

model, _, preprocess = open_clip.create_model_and_transforms(
    DEFAULT, "webli", precision="bf16" if has_bf16() else "fp32"
)
texts, app = torch.randn(20, 768), FastAPI()


@torch.inference_mode()
def classify(data: bytes) -> int:
    image = preprocess(Image.open(io.BytesIO(data)))[None].to(next(model.visual.parameters()).dtype)
    return int((model.encode_image(image, normalize=True).float() @ texts.T).argmax())


@app.post("/predict")
async def predict(request: Request) -> dict[str, int]:
    return {"label": await run_in_threadpool(classify, await request.body())}
