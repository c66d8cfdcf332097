"""Serves an ONNX model over the Open Inference Protocol, under its file's stem, and batches its requests.

    python examples/serve.py model.onnx --port 8000 --grpc-port 8001
    curl http://127.0.0.1:8000/v2/models/model

It has no authentication and no TLS: put it behind a proxy before you give it another --host.
"""

import argparse
import asyncio
import sys
from contextlib import asynccontextmanager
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
SERVER = {"name": "tensorway", "version": tw.__version__, "extensions": ["binary_tensor_data"]}
SMALL = 2**14  # bytes or elements that take less time to code than to send to a thread


class Service:
    """What HTTP and gRPC share."""

    def __init__(self, model, name, batcher, limits):
        self.model, self.name, self.batcher, self.limits = model, name, batcher, limits
        self.metadata = serving.model_metadata(model, name) | {"versions": [VERSION]}

    def check(self, name, version):
        if (name, version or VERSION) != (self.name, VERSION):
            raise HTTPException(404, f"there is no model {name!r} of version {version or VERSION!r}")

    async def answer(self, request, encode):
        outputs = await self.batcher(request.inputs, outputs=request.outputs)
        size = sum(getattr(each, "size", SMALL) for each in outputs)
        return await code(size, encode, outputs, request, model_name=self.name, model_version=VERSION)


async def code(size, function, *arguments, **keywords):
    """Keeps long work off the event loop."""
    if size <= SMALL:
        return function(*arguments, **keywords)
    return await asyncio.to_thread(function, *arguments, **keywords)


def reply(message):
    return Response(message.body, message.status, message.headers)


async def refuse(request, error):
    if isinstance(error, HTTPException):
        return reply(serving.encode_error(error.detail, error.status_code))
    return reply(serving.encode_error(error, 400 if isinstance(error, ClientDisconnect) else None))


def http_app(service, lifespan):
    def check_model(request):
        service.check(request.path_params["name"], request.path_params.get("version"))

    def fixed(answer):
        async def endpoint(request):
            if request.path_params:
                check_model(request)
            return JSONResponse(answer)

        return endpoint

    async def infer(request):
        check_model(request)
        reader = serving.RequestReader(request.headers, limits=service.limits, model=service.model)
        size, growth = 0, 1000 if "Content-Encoding" in request.headers else 1
        async for chunk in request.stream():
            size += growth * len(chunk)
            await code(growth * len(chunk), reader.feed, chunk)
        message = await service.answer(await code(size, reader.finish), serving.encode_response)
        # Many clients list every encoding unasked. One that names just one, as tritonclient does, wants it.
        if (encoding := request.headers.get("Accept-Encoding")) in ("gzip", "deflate"):
            message = await code(sum(map(len, message.chunks)), message.compressed, encoding)
        return reply(message)

    routes = [
        Route("/v2", fixed(SERVER)),
        Route("/v2/health/live", fixed({"live": True})),
        Route("/v2/health/ready", fixed({"ready": True})),
    ]
    for prefix in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes.append(Route(prefix, fixed(service.metadata)))
        routes.append(Route(f"{prefix}/ready", fixed({"name": service.name, "ready": True})))
        routes.append(Route(f"{prefix}/infer", infer, methods=["POST"]))
    refused = (tw.TensorwayError, MemoryError, HTTPException, ClientDisconnect)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(refused, refuse), lifespan=lifespan)


def grpc_server(service):
    import grpc
    from tritonclient.grpc import service_pb2 as messages
    from tritonclient.grpc import service_pb2_grpc as stubs

    async def check_model(name, version, context):
        try:
            service.check(name, version)
        except HTTPException as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, serving.encode_grpc_error(error.detail)[1])

    class Servicer(stubs.GRPCInferenceServiceServicer):
        async def ServerLive(self, message, context):
            return messages.ServerLiveResponse(live=True)

        async def ServerReady(self, message, context):
            return messages.ServerReadyResponse(ready=True)

        async def ServerMetadata(self, message, context):
            return messages.ServerMetadataResponse(**SERVER)

        async def ModelReady(self, message, context):
            await check_model(message.name, message.version, context)
            return messages.ModelReadyResponse(ready=True)

        async def ModelMetadata(self, message, context):
            await check_model(message.name, message.version, context)
            return messages.ModelMetadataResponse(**service.metadata)

        async def ModelInfer(self, message, context):
            await check_model(message.model_name, message.model_version, context)
            try:
                size = message.ByteSize()
                request = await code(size, serving.decode_grpc_request, message, limits=service.limits)
                return await service.answer(request, serving.encode_grpc_response)
            except (tw.TensorwayError, MemoryError) as error:
                await context.abort(*serving.encode_grpc_error(error))

    largest = min(service.limits.body_bytes, 2**31 - 1)
    # By default gRPC would share a port with another server, and take half of its requests.
    server = grpc.aio.server(options=[("grpc.max_receive_message_length", largest), ("grpc.so_reuseport", 0)])
    stubs.add_GRPCInferenceServiceServicer_to_server(Servicer(), server)
    return server


def create_app(model, name, limits, *, grpc_address=None, **batching):
    try:
        batcher = serving.Batcher(model, **batching)
    except tw.ModelError as error:
        print(f"Each request runs alone, since {error}", file=sys.stderr)
        batcher = serving.Batcher(model, **batching | {"max_batch": 1})
    service = Service(model, name, batcher, limits)

    @asynccontextmanager
    async def lifespan(app):
        async with batcher:
            if grpc_address is None:
                yield
                return
            server = grpc_server(service)
            port = server.add_insecure_port(grpc_address)
            await server.start()
            print(f"gRPC is on port {port}", file=sys.stderr, flush=True)
            yield
            await server.stop(grace=30)

    return http_app(service, lifespan)


def port(text):
    if not 0 <= int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"a port is from 0 to 65535, not {text}")
    return int(text)


def padding(text):
    name, _, value = text.rpartition("=")
    return name, int(value) if value.lstrip("-").isdigit() else float(value)


def main():
    defaults = serving.Limits()
    parser = argparse.ArgumentParser(
        description="Serve an ONNX model over the Open Inference Protocol.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("model", type=Path, help="an ONNX file; its stem is the model's name")
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=port, default=8000, help="the port for HTTP; 0 picks a free one")
    add("--grpc-port", type=port, help="serve gRPC too, on this port")
    add("--max-body-bytes", type=int, default=defaults.body_bytes, help="the largest request")
    add("--max-json-bytes", type=int, default=defaults.json_bytes, help="the most JSON in one")
    add("--max-batch", type=int, default=32, help="the most rows in one run")
    add("--max-wait", type=float, default=0.002, help="the seconds that a request may wait for others")
    add("--max-queue", type=int, default=1024, help="the most requests that wait")
    add("--pad", type=padding, nargs="+", default=[], metavar="INPUT=VALUE", help="inputs that may be padded")
    given = parser.parse_args()
    host = f"[{given.host}]" if ":" in given.host else given.host
    try:
        app = create_app(
            tw.Model(given.model),
            given.model.stem,
            serving.Limits(body_bytes=given.max_body_bytes, json_bytes=given.max_json_bytes),
            grpc_address=None if given.grpc_port is None else f"{host}:{given.grpc_port}",
            max_batch=given.max_batch,
            max_wait=given.max_wait,
            max_queue=given.max_queue,
            pad=dict(given.pad),
        )
    except tw.TensorwayError as error:
        parser.error(str(error))
    uvicorn.run(app, host=given.host, port=given.port, access_log=False)


if __name__ == "__main__":
    main()
