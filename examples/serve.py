"""Serves an ONNX model over the Open Inference Protocol, under its file's stem.

    python examples/serve.py model.onnx --port 8000
    curl http://127.0.0.1:8000/v2/models/model

It has no authentication and no TLS: put it behind a proxy before you give it another --host.
"""

import argparse
import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import tensorway as tw
from tensorway import serving

VERSION = "1"


def reply(message):
    return Response(message.body, message.status, message.headers)


async def refuse(request, error):
    if isinstance(error, HTTPException):
        return reply(serving.encode_error(error.detail, error.status_code))
    return reply(serving.encode_error(error))


def create_app(model, name, limits):
    metadata = serving.model_metadata(model, name) | {"versions": [VERSION]}
    server = {"name": "tensorway", "version": tw.__version__, "extensions": ["binary_tensor_data"]}
    # ONNX Runtime uses every core for one run, and keeps the memory of as many runs as were ever at once.
    runners = ThreadPoolExecutor(2)

    def check_model(request):
        asked = request.path_params["name"], request.path_params.get("version", VERSION)
        if asked != (name, VERSION):
            raise HTTPException(404, "there is no model {!r} of version {!r}".format(*asked))

    def fixed(answer):
        async def endpoint(request):
            if request.path_params:
                check_model(request)
            return JSONResponse(answer)

        return endpoint

    def run(reader):
        request = reader.finish()
        outputs = model.run(request.inputs, request.outputs)
        return reply(serving.encode_response(outputs, request, model_name=name, model_version=VERSION))

    async def infer(request):
        check_model(request)
        reader = serving.RequestReader(request.headers, limits=limits)
        async for chunk in request.stream():
            reader.feed(chunk)
        return await asyncio.get_running_loop().run_in_executor(runners, run, reader)

    routes = [
        Route("/v2", fixed(server)),
        Route("/v2/health/live", fixed({"live": True})),
        Route("/v2/health/ready", fixed({"ready": True})),
    ]
    for prefix in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(prefix, fixed(metadata)))
        routes.append(Route(f"{prefix}/ready", fixed({"name": name, "ready": True})))
        routes.append(Route(f"{prefix}/infer", infer, methods=["POST"]))
    refused = (tw.TensorwayError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, refuse))


def main():
    defaults = serving.Limits()
    parser = argparse.ArgumentParser(
        description="Serve an ONNX model over the Open Inference Protocol.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("model", type=Path, help="an ONNX file; its stem is the model's name")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    parser.add_argument("--port", type=int, default=8000, help="the port; 0 picks a free one")
    parser.add_argument("--max-body-bytes", type=int, default=defaults.body_bytes, help="the largest request")
    parser.add_argument(
        "--max-json-bytes", type=int, default=defaults.json_bytes, help="the most JSON in one"
    )
    arguments = parser.parse_args()
    if not 0 <= arguments.port < 2**16:
        parser.error(f"a port is from 0 to 65535, not {arguments.port}")
    try:
        limits = serving.Limits(body_bytes=arguments.max_body_bytes, json_bytes=arguments.max_json_bytes)
        app = create_app(tw.Model(arguments.model), arguments.model.stem, limits)
    except tw.TensorwayError as error:
        parser.error(str(error))
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)


if __name__ == "__main__":
    main()
