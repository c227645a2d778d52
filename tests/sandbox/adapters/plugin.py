"""What both adapters need of Pulumi's provider protocol."""

import functools
import importlib
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import any_pb2, empty_pb2, json_format, struct_pb2
from google.rpc import status_pb2

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
LARGE_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def _package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def _stubs(name):
    """Imports Pulumi's generated stubs without the SDK around them, which would slow every run."""
    if "pulumi_stubs" not in sys.modules:
        package = sys.modules["pulumi_stubs"] = types.ModuleType("pulumi_stubs")
        package.__path__ = [str(_package_folder("pulumi") / "runtime" / "proto")]
    return importlib.import_module(f"pulumi_stubs.{name}")


pb = _stubs("provider_pb2")
_rpc = _stubs("provider_pb2_grpc")


class Refusal(Exception):
    """Shown to the user as the resource's error."""


class PartialFailure(Refusal):
    """The resource exists although the step failed. The engine records it, with the new inputs and `initErrors`."""

    def __init__(self, message, id, outputs):
        super().__init__(message)
        self.detail = any_pb2.Any()
        self.detail.Pack(pb.ErrorResourceInitFailed(id=id, properties=struct(outputs), reasons=[message]))


def program(name):
    """A program of the sandbox's toolchain."""
    own = Path(os.environ.get("SANDBOX_TOOLCHAIN") or os.devnull) / name
    return own if own.exists() else Path(__file__).resolve().parents[3] / ".tools" / "bin" / name


def spawn(argv, **options):
    """Starts a process that is killed when the calling thread ends, with its output on a pipe."""
    # Not preexec_fn: its fork() is unsafe beside gRPC's threads.
    return subprocess.Popen(["setpriv", "--pdeathsig=KILL", *argv], stdout=subprocess.PIPE, text=True, **options)


def method(function):
    @functools.wraps(function)
    def handle(self, request, context):
        try:
            return function(self, request)
        except Refusal as error:
            message = str(error)[:4000]
            if isinstance(error, PartialFailure):
                status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=message)
                status.details.append(error.detail)
                context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.UNKNOWN, message)

    return handle


def plain(struct):
    return _whole_numbers(json_format.MessageToDict(struct))


def _whole_numbers(value):
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def struct(values):
    message = struct_pb2.Struct()
    message.update(values)
    return message


def type_token(urn):
    return urn.split("::")[2].rpartition("$")[2]


def differences(old, new, path=()):
    """Yields (path, ADD | DELETE | UPDATE) for each leaf that differs."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    elif not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield path, "ADD" if old is None else "DELETE" if new is None else "UPDATE"
        return
    for key in sorted(old.keys() | new.keys()):
        yield from differences(old.get(key), new.get(key), (*path, key))


def diff_response(changes, replaces, delete_before_replace=False):
    """`changes` come from `differences` of the inputs. `replaces` says whether a path forces a replacement."""
    return pb.DiffResponse(
        changes=pb.DiffResponse.DIFF_SOME if changes else pb.DiffResponse.DIFF_NONE,
        diffs=sorted({path[0] for path, _ in changes}),
        replaces=sorted({path[0] for path, _ in changes if replaces(path)}),
        deleteBeforeReplace=delete_before_replace,
        hasDetailedDiff=True,
        detailedDiff={
            property_path(path): pb.PropertyDiff(kind=f"{kind}_REPLACE" if replaces(path) else kind, inputDiff=True)
            for path, kind in changes
        },
    )


def property_path(path):
    def step(key):
        is_name = isinstance(key, str) and re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII)
        return f".{key}" if is_name else f"[{json.dumps(key, ensure_ascii=False)}]"

    return "".join(map(step, path)).removeprefix(".")


class Provider(_rpc.ResourceProviderServicer):
    sdk: str  # The Python package whose plugin this stands in for.

    def configure(self, config):
        raise NotImplementedError

    @method
    def GetPluginInfo(self, request):
        sdk = json.loads((_package_folder(self.sdk) / "pulumi-plugin.json").read_text())
        return _stubs("plugin_pb2").PluginInfo(version=sdk["version"])

    @method
    def CheckConfig(self, request):
        return pb.CheckResponse(inputs=request.news)

    @method
    def DiffConfig(self, request):
        return pb.DiffResponse()  # The engine compares the settings itself, and replaces nothing.

    @method
    def Configure(self, request):
        self.configure(plain(request.args))
        return pb.ConfigureResponse(supportsPreview=True)

    @method
    def Cancel(self, request):
        return empty_pb2.Empty()


def serve(provider):
    """Serves until the engine ends this process, or dies."""
    engine = os.getppid()
    server = grpc.server(ThreadPoolExecutor(8), options=LARGE_MESSAGES)
    _rpc.add_ResourceProviderServicer_to_server(provider, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    while os.getppid() == engine:
        time.sleep(0.1)
    os._exit(1)
